import pytest

from tests.media.samples import serve


@pytest.fixture(scope="session")
def server():
    with serve() as server:
        yield server
