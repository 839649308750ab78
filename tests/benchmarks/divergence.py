"""KL divergence from a 16-bit model, in nats per token, measured through the server.

    python -m tests.benchmarks.divergence demo fp8 int8 int4 path/to/model-Q4_K_M.gguf

Each argument after the first is a mode of --quantize, or another checkpoint of the same model. The 16-bit model
writes replies by plain sampling, and every model then scores them. With r = q / p, the divergence is the sum over the
vocabulary of p (r - 1 - log r). That is added up over the tokens among both models' likeliest 20, and estimated
without bias for the rest by the token that was drawn.
"""

import argparse
import itertools
import math
import statistics

from tests.support.server import Server

MODES = "fp8", "int8", "int4"
ALTERNATIVES = 20
PLAIN_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "presence_penalty": 0}
QUESTIONS = (
    "Tell me a story about a fox who learns to fly.",
    "Write a Python function that merges two sorted lists.",
    "Tell me a story about a girl and her robot.",
    "Why is the sky blue?",
    "Tell me a story about a lost kitten.",
    "What is 47 + 38? Explain each step.",
    "Tell me a story about two friends who build a boat.",
    "Give me a plan for three days in Lisbon.",
)


def write_replies(server, count, length):
    """Each is its prompt's tokens and its own."""
    questions = list(itertools.islice(itertools.cycle(QUESTIONS), count))
    prompts = [server.tokenize(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n") for text in questions]
    calls = [server.stream(tokens=one, seed=i, max_tokens=length, **PLAIN_SAMPLING) for i, one in enumerate(prompts)]
    return [(prompt, list(server.join(call)[0].token_ids)) for prompt, call in zip(prompts, calls, strict=True)]


def score(server, replies):
    """For each reply and token: its id, its logprob, and the logprobs of the likeliest, by id."""
    calls = [server.stream(tokens=ask + own, max_tokens=1, prompt_logprobs=ALTERNATIVES) for ask, own in replies]
    return [
        [
            (row.token_id, row.logprob, {one.token_id: one.logprob for one in row.top})
            for row in server.join(call)[0].prompt_logprobs[len(prompt) - 1 :]
        ]
        for (prompt, _), call in zip(replies, calls, strict=True)
    ]


def token_divergence(exact, other):
    def gap(log_p, log_q):
        return math.expm1(log_q - log_p) - (log_q - log_p)

    (drawn, log_p, top), (_, log_q, other_top) = exact, other
    shared = top.keys() & other_top.keys()
    known = sum(math.exp(top[token]) * gap(top[token], other_top[token]) for token in shared)
    return known + (0 if drawn in shared else gap(log_p, log_q))


def divergence(exact, other):
    """The mean, and its standard error over replies."""
    sums = [sum(map(token_divergence, *pair)) for pair in zip(exact, other, strict=True)]
    mean = sum(sums) / sum(map(len, exact))
    residuals = [total - mean * len(reply) for total, reply in zip(sums, exact, strict=True)]
    return mean, statistics.stdev(residuals) * math.sqrt(len(exact)) / sum(map(len, exact))


def measure(model, variants, count=32, length=128, flags=()):
    """Yields each variant with its divergence and standard error."""
    with Server("--model", model, *flags) as server:
        replies = write_replies(server, count, length)
        exact = score(server, replies)
    for variant in variants:
        arguments = (model, "--quantize", variant) if variant in MODES else (variant,)
        with Server("--model", *arguments, *flags) as server:
            yield variant, *divergence(exact, score(server, replies))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--replies", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    options, flags = parser.parse_known_args()  # the rest go to the server
    for variant, mean, error in measure(options.model, options.variants, options.replies, options.tokens, flags):
        print(f"{mean:.5f} ± {error:.5f}  {variant}", flush=True)


if __name__ == "__main__":
    main()
