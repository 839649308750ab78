"""Writes each fuzzer's first inputs into FOLDER/NAME: python -m tests.fuzz.seeds FOLDER"""

import json
import sys
from pathlib import Path

from tests.support import gguf_files
from tests.support.checkpoints import Spec, checkpoint
from tests.support.text_tool import DEMO
from tests.text.test_chat_template import SNIPPETS
from tests.text.test_tokenizer import SAMPLES

XML = "\3\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=n>\n[1]\n</parameter>\n</function>\n\4"
JSON = '\3\n{"name": "f", "arguments": {"s": "a\\"", "o": [{}]}}\n\4'
HEADER = {
    "w": {"dtype": "F8_E4M3", "shape": [4, 7], "data_offsets": [0, 28]},
    "w_scale_inv": {"dtype": "F32", "shape": [1, 1], "data_offsets": [28, 32]},
    "b": {"dtype": "BF16", "shape": [16], "data_offsets": [32, 64]},
}
TOKENIZER = json.loads((DEMO / "tokenizer.json").read_text())
TOKENIZER["model"] |= {"vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3}, "merges": ["a b"]}
TOKENIZER["added_tokens"] = [{"id": 4, "content": "<x>"}]
SMALL = {"hidden": 64, "vocabulary": 280, "tokens": 260, "query_heads": 2, "kv_heads": 1, "head_size": 128, "ffn": 64}
SPECS = Spec("qwen3_5", **SMALL), Spec("qwen3_5_moe_text", experts=3, mtp=True, **SMALL), Spec("llama", **SMALL)


def header(file):
    return file.read_bytes()[: gguf_files.library().GGUFReader(file).data_offset]


def gguf_headers():
    models = [header(gguf_files.gguf(checkpoint(spec), "Q4_0")) for spec in SPECS]
    return [*models, models[0] + header(gguf_files.mmproj(checkpoint(SPECS[0])))]


SEEDS = {
    "checkpoint": [(DEMO / "config.json").read_text(), json.dumps(HEADER), '{"weight_map": {"w": "a.safetensors"}}'],
    "reply": [f"2Hm\n\2\n\nOk {XML}\n{XML}", f"1\1Hm\2{JSON}{JSON}"],
    "template": [(DEMO / "chat_template.jinja").read_text()]
    + ["{% set s, n, xs, d = ' a,é ', 7, [3, 1], {'b': 1.0, 'a': [none]} %}" + snippet for snippet in SNIPPETS],
    "tokenizer": [*SAMPLES, json.dumps(TOKENIZER)],
}

if __name__ == "__main__":
    SEEDS["checkpoint"] += gguf_headers()
    for name, seeds in SEEDS.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed-{number}").write_bytes(seed if isinstance(seed, bytes) else seed.encode())
