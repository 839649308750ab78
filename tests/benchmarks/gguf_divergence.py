"""KL divergence from a 16-bit model, for Mekong and for llama.cpp on the same GGUF files and the same replies.

    python -m tests.benchmarks.gguf_divergence demo/model Q8_0 Q4_K_M

llama.cpp's tools make the files from the folder. The measure is that of divergence.py.
"""

import argparse
from pathlib import Path

import numpy as np

from tests.benchmarks.divergence import ALTERNATIVES, score, token_divergence, write_replies
from tests.support.gguf_files import gguf
from tests.support.llama_cpp import LIBRARY, LlamaCpp
from tests.support.server import Server


def score_by_llama_cpp(model, replies):
    """As `score`."""

    def entry(token, row):
        top = np.argpartition(row, -ALTERNATIVES)[-ALTERNATIVES:].tolist()
        return token, float(row[token]), {id: float(row[id]) for id in top}

    return [list(map(entry, own, model.logprobs(ask + own[:-1])[len(ask) - 1 :])) for ask, own in replies]


def measure(folder, types, count, length, library=LIBRARY):
    """Yields each type with Mekong's divergence, llama.cpp's, and the standard error of their difference."""
    with Server("--model", folder) as server:
        replies = write_replies(server, count, length)
        exact = score(server, replies)
    lengths = np.array([len(reply) for reply in exact])

    def sums(scores):
        return np.array([sum(map(token_divergence, *pair)) for pair in zip(exact, scores, strict=True)])

    for type in types:
        file = gguf(folder, type, merged=False)
        with Server("--model", file) as server, LlamaCpp(file, library) as peer:
            ours, theirs = sums(score(server, replies)), sums(score_by_llama_cpp(peer, replies))
        residuals = ours - theirs - (ours - theirs).sum() / lengths.sum() * lengths
        yield type, *np.array([ours.sum(), theirs.sum(), residuals.std(ddof=1) * count**0.5]) / lengths.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="+")
    parser.add_argument("--replies", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--library", default=LIBRARY, help="another build of libllama.so")
    options = parser.parse_args()
    print("| Type | Mekong | llama.cpp | Difference |\n|---|---|---|---|")
    for type, ours, theirs, error in measure(
        options.folder, options.types, options.replies, options.tokens, options.library
    ):
        print(f"| {type} | {ours:.5f} | {theirs:.5f} | {ours - theirs:+.5f} ± {error:.5f} |", flush=True)


if __name__ == "__main__":
    main()
