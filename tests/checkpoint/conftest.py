import os

import pytest

from tests.checkpoint.mock_hub import MockHub, files_of
from tests.support.checkpoints import DEMO


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(files_of(DEMO) | {"README.md": b"words", "pytorch_model.bin": b"pickle"})
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,127.0.0.2")
    yield hub
    hub.close()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub"
