import pytest

from tests.support.text_tool import DEMO, TextTool


@pytest.fixture
def tool():
    """With the demo's tokenizer and template loaded."""
    with TextTool() as tool:
        tool.load(DEMO)
        yield tool
