"""The MTP head against a plain reference. transformers ignores its weights, and a wrong head only costs speed."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from tests.support.server import BIN, ROOT, Server, user

DEMO = ROOT / "demo" / "model"
SUBJECTS = ["a fox who learns to fly", "a lost kitten", "two friends and a kite", "a dragon who bakes bread"]
GREEDY = {"temperature": 0, "repetition_penalty": 1}


class Reference(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        target = AutoModelForCausalLM.from_pretrained(DEMO, dtype=dtype)
        config, width = target.config, target.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (qwen.Qwen3_5MoeRMSNorm(width) for _ in "abc")
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([qwen.Qwen3_5MoeDecoderLayer(config, 3)])
        stored = load_file(DEMO / "model.safetensors")
        self.load_state_dict({name[4:]: value for name, value in stored.items() if name.startswith("mtp.")})
        self.to(dtype).target = target

    def guess(self, hidden, next_tokens):
        """Row t, at position t, joins hidden[t] with token t + 1."""
        model = self.target.model
        parts = [self.pre_fc_norm_embedding(model.embed_tokens(next_tokens)), self.pre_fc_norm_hidden(hidden)]
        joined = self.fc(torch.cat(parts, -1))[None]
        rope = model.rotary_emb(joined, torch.arange(len(hidden)).expand(3, 1, -1))
        return self.norm(self.layers[0](joined, rope))[0]

    def hidden(self, tokens):
        return self.target.model(tokens[None]).last_hidden_state[0]

    @torch.no_grad()
    def logits(self, tokens):
        tokens = torch.tensor(tokens)
        return self.target.lm_head(self.guess(self.hidden(tokens)[:-1], tokens[1:])).float()

    @torch.no_grad()
    def accepted(self, tokens, prompt_length, depth):
        """How many of the reply's tokens greedy drafting guesses, `depth` at a time."""
        tokens = torch.tensor(tokens)
        hidden, position, total = self.hidden(tokens), prompt_length, 0
        while position + 1 < len(tokens):
            rows = hidden[:position]
            for _ in range(min(depth, len(tokens) - position - 1)):
                rows = torch.cat([rows, self.guess(rows, tokens[1 : position + 1])[-1:]])
                if self.target.lm_head(rows[-1]).argmax() != tokens[position + 1]:
                    break
                position, total = position + 1, total + 1
            position += 1
        return total


@pytest.fixture(scope="module")
def reference():
    return Reference(torch.float32)


def prompt_for(subject):
    messages = [user(f"Tell me a story about {subject}.")]
    return AutoTokenizer.from_pretrained(DEMO).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_logits_match_the_reference(reference):
    tokens = [token for subject in SUBJECTS for token in prompt_for(subject)]
    program = BIN.parent / "tests" / "bin" / "mtp_logits"
    written = subprocess.run([program, DEMO, *map(str, tokens)], check=True, capture_output=True).stdout
    ours = torch.frombuffer(bytearray(written), dtype=torch.float32).view(len(tokens), -1)[1:]
    exact, rounded = reference.logits(tokens), Reference(torch.bfloat16).logits(tokens)
    levels = torch.tensor([0.5, 0.9, 0.99])
    assert ((ours - exact).abs().quantile(levels) <= 2 * (rounded - exact).abs().quantile(levels)).all()


@pytest.mark.parametrize(("ranks", "depth"), [(1, 1), (3, 3)])
def test_drafts_are_accepted_as_often_as_the_references(reference, ranks, depth):
    ours = expected = 0
    with Server("--model", "demo", "--tp", ranks, "--speculate", depth) as server:
        for prompt in map(prompt_for, SUBJECTS):
            reply = server.generate(tokens=prompt, max_tokens=60, **GREEDY)
            ours += reply.usage.accepted_draft_tokens
            expected += reference.accepted([*prompt, *reply.token_ids], len(prompt), depth)
    assert expected > 80
    assert ours == pytest.approx(expected, rel=0.05)


def test_shared_noise_keeps_acceptance_high_at_temperature():
    with Server("--model", "demo", "--speculate", 1) as server:
        usages = [
            server.generate(f"Tell me a story about {subject}.", max_tokens=200, temperature=0.8, seed=seed).usage
            for subject in SUBJECTS
            for seed in range(4)
        ]
    accepted = sum(usage.accepted_draft_tokens for usage in usages)
    steps = sum(usage.completion_tokens - 1 for usage in usages) - accepted
    assert accepted / steps > 0.72  # independent noise gives 0.69
