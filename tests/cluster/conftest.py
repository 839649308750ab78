import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """Keeps the token of loopback worker ports out of the real home."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
