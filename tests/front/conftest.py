import httpx
import openai
import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server():
    with Server("--model", "demo", "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client
