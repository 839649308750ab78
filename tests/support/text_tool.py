"""Drives tests/text/text_tool.cc."""

import json
import subprocess
from dataclasses import dataclass, field

from tests.support.server import BIN, ROOT

DEMO = ROOT / "demo" / "model"
ENDINGS = ["reply", "continue", "none"]


class Refused(Exception):
    pass


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments]

    @classmethod
    def join(cls, deltas):
        reply = cls()
        for delta in deltas:
            reply.reasoning += delta["reasoning"]
            reply.content += delta["content"]
            for index, name, arguments in delta["calls"]:
                if name:
                    reply.calls.append([name, ""])
                assert index == len(reply.calls) - 1
                reply.calls[index][1] += arguments
        return reply

    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class TextTool:
    def __init__(self):
        program = BIN.parent / "tests" / "bin" / "text_tool"
        self.process = subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()

    def ask(self, command, **request):
        print(json.dumps({"command": command, **request}), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise Refused(answer["error"])
        return answer

    def load(self, folder, template=None):
        """Returns the CPU seconds that it took."""
        return self.ask("load", folder=str(folder), template=template)["seconds"]

    def encode(self, text):
        return self.ask("encode", texts=[text])["ids"][0]

    def render(self, messages, tools=None, ending="reply", **variables):
        return self.ask("render", messages=messages, tools=tools, variables=variables, ending=ENDINGS.index(ending))

    def parse(self, ids, **reply_format):
        return Reply.join(self.ask("parse", steps=[ids], **reply_format)["deltas"])

    def masks(self, ids, given=0, drafts=None):
        return self.ask("masks", ids=ids, given=given, drafts=drafts or [[]] * len(ids))

    def allows(self, text):
        """Whether the latest constraint lets the model write `text` and stop."""
        return self.masks(self.encode(text + "<|im_end|>"))["allowed"]
