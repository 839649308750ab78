"""Random checkpoints in the layouts that Qwen publishes, written once under build/checkpoints.

    folder = checkpoint(MOE)
    folder = checkpoint(replace(NEXT, fp8=True, mtp=True))
    python -m tests.support.checkpoints QWEN_0_8B    # prints the folder

The weights are drawn so that a mistake anywhere shows in the logprobs. PyTorch is imported only to write.
"""

import fcntl
import hashlib
import json
import math
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEMO = ROOT / "demo" / "model"
CACHE = ROOT / "build" / "checkpoints"
GDN_HEAD = 128
BLOCK = 128
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
# They follow the demo's added tokens, in this order. The keys are those of config.json.
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
DEMO_ADDED_TOKENS = 9
# Goes before the demo's template, whose messages are plain text.
RENDER_PARTS = """{%- macro render(content) -%}
  {%- for part in ([{'text': content}] if content is string else content) -%}
    {%- if 'text' in part -%}{{- part.text -}}
    {%- else -%}{{- '<|vision_start|><|' ~ ('video' if part.type == 'video' else 'image') ~ '_pad|><|vision_end|>' -}}
    {%- endif -%}
  {%- endfor -%}
{%- endmacro -%}
"""


@dataclass(frozen=True)
class Spec:
    model_type: str  # qwen3_5 and qwen3_5_moe nest their config and have a vision tower
    hidden: int = 256
    layers: int = 4
    vocabulary: int = 1000
    tokens: int = 950  # before the added ones; the last rows of the vocabulary have no token
    positions: int = 4096
    query_heads: int = 8
    kv_heads: int = 2
    head_size: int = 256
    key_heads: int = 2
    value_heads: int = 6
    ffn: int = 384
    experts: int = 0
    experts_per_token: int = 3
    expert_width: int = 128
    vision: tuple[int, int, int, int] = (1, 64, 1, 64)  # depth, width, heads, MLP width
    tied: bool = False
    mtp: bool = False
    yarn: bool = False
    split_experts: tuple[int, ...] = ()  # the layers that store them one by one; the MTP layer always does
    dtype: str = "bfloat16"
    fp8: bool = False
    scale_dtype: str = "bfloat16"
    dequantized: bool = False  # with fp8: the same values, stored in fp32
    shards: int = 1
    seed: int = 0

    @property
    def hybrid(self):
        return self.model_type not in ("llama", "qwen3")

    @property
    def multimodal(self):
        return self.model_type in ("qwen3_5", "qwen3_5_moe")

    def is_attention(self, layer):
        return not self.hybrid or layer % 4 == 3


# Between them: value-to-key ratios of 1, 2 and 3, the three shapes of config, and both layouts of experts.
DENSE = Spec("qwen3_5", key_heads=5, value_heads=5, ffn=448, tied=True)
MOE = Spec("qwen3_5_moe_text", experts=7, split_experts=(1,), shards=3)
NEXT = Spec("qwen3_next", key_heads=3, value_heads=6, ffn=128, experts=10, split_experts=(0, 1, 2, 3))
QWEN3 = Spec("qwen3", layers=2, query_heads=6, head_size=128)
LLAMA = Spec("llama", hidden=192, layers=2, query_heads=6, head_size=64, tied=True)
# Towers with heads of 64 and of 72; the second's widths need padding, as those of Qwen's largest tower do.
VISION = Spec("qwen3_5", key_heads=1, value_heads=3, vision=(2, 192, 3, 256), mtp=True)
VISION_72 = replace(VISION, vision=(2, 576, 8, 272), mtp=False)
QWEN_0_8B = Spec(
    "qwen3_5",
    hidden=1024,
    layers=24,
    vocabulary=248320,
    tokens=248044,
    positions=262144,
    key_heads=16,
    value_heads=16,
    ffn=3584,
    vision=(12, 768, 12, 3072),
    tied=True,
    mtp=True,
)


def config(spec):
    rope = {"rope_type": "default", "rope_theta": 1e7, **(YARN if spec.yarn else {})}
    text = {
        "model_type": spec.model_type + "_text" * spec.multimodal,
        "dtype": spec.dtype,
        "eos_token_id": spec.tokens,
        "hidden_size": spec.hidden,
        "num_hidden_layers": spec.layers,
        "vocab_size": spec.vocabulary,
        "max_position_embeddings": spec.positions,
        "num_attention_heads": spec.query_heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "shared_expert_intermediate_size" if spec.experts else "intermediate_size": spec.ffn,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": spec.tied,
    }
    if spec.experts:
        text |= {
            "num_experts": spec.experts,
            "num_experts_per_tok": spec.experts_per_token,
            "moe_intermediate_size": spec.expert_width,
        }
    if spec.hybrid:
        text |= {"linear_num_key_heads": spec.key_heads, "linear_num_value_heads": spec.value_heads}
    if spec.model_type.startswith("qwen3_5"):
        kinds = ["full_attention" if spec.is_attention(i) else "linear_attention" for i in range(spec.layers)]
        rope |= {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
        text |= {"layer_types": kinds, "rope_parameters": rope, "mtp_num_hidden_layers": 1}
    else:
        text |= {"rope_theta": 1e6, "rope_scaling": YARN if spec.yarn else None}
    if spec.model_type == "qwen3_next":
        text |= {"partial_rotary_factor": 0.25, "full_attention_interval": 4, "norm_topk_prob": True}

    whole = text
    if spec.multimodal:
        depth, width, heads, mlp = spec.vision
        vision = {"depth": depth, "hidden_size": width, "intermediate_size": mlp, "out_hidden_size": spec.hidden}
        whole = {"model_type": spec.model_type, "text_config": text, "vision_config": vision | {"num_heads": heads}}
        whole |= {key: id for id, key in enumerate(VISION_TOKENS, spec.tokens + DEMO_ADDED_TOKENS)}
        whole["tie_word_embeddings"] = spec.tied
    if spec.fp8 and not spec.dequantized:
        scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        whole["quantization_config"] = scheme
    return whole


class _Weights:
    """Fills `tensors` with every tensor of a checkpoint."""

    def __init__(self, spec):
        import torch

        self.torch, self.spec, self.tensors = torch, spec, {}
        self.random = torch.Generator().manual_seed(spec.seed)
        # Tensors are windows on one pool, which is far quicker than drawing each. Its length is prime, so that
        # no two rows are the same.
        self.pool = torch.randn(4_000_037, generator=self.random)
        self.dtype = getattr(torch, spec.dtype)

        prefix = "model.language_model." if spec.multimodal else "model."
        for name in [prefix + "embed_tokens.weight"] + ["lm_head.weight"] * (not spec.tied):
            self.plain(name, spec.vocabulary, spec.hidden, gain=2)
        self.norm(prefix + "norm.weight", spec.hidden)
        for layer in range(spec.layers):
            self.layer(f"{prefix}layers.{layer}.", spec.is_attention(layer), layer in spec.split_experts)
        if spec.multimodal:
            self.vision("model.visual.")
        if spec.mtp:
            self.plain("mtp.fc.weight", spec.hidden, 2 * spec.hidden)
            for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
                self.norm(f"mtp.{name}.weight", spec.hidden)
            self.layer("mtp.layers.0.", attention=True, split=True)

    def normal(self, shape, deviation, dtype):
        size, start = math.prod(shape), int(self.torch.randint(len(self.pool), (), generator=self.random))
        values = self.torch.empty(size, dtype=dtype)
        done = 0
        while done < size:
            window = self.pool[start : start + size - done]
            values[done : done + len(window)] = window * deviation
            done, start = done + len(window), 0
        return values.view(shape)

    def plain(self, name, *shape, gain=1.0):
        self.tensors[name] = self.normal(shape, gain / math.sqrt(shape[-1]), self.dtype)

    def linear(self, name, *shape, gain=1.0):
        self.plain(name, *shape, gain=gain)
        if self.spec.fp8:
            self.quantize(name)

    def quantize(self, name):
        torch, weight = self.torch, self.tensors[name].float()
        blocks = torch.nn.functional.max_pool2d(weight.abs().unsqueeze(-3), BLOCK, ceil_mode=True).squeeze(-3)
        # Uneven headroom makes a neighbouring block's scale plainly wrong.
        scales = blocks / 440 * 4 ** torch.rand(blocks.shape, generator=self.random)
        scales = scales.to(getattr(torch, self.spec.scale_dtype))
        values = (weight / expand_scales(scales, weight.shape)).to(torch.float8_e4m3fn)
        if self.spec.dequantized:
            self.tensors[name] = values.float() * expand_scales(scales, weight.shape)
        else:
            self.tensors |= {name: values, name + "_scale_inv": scales}

    def norm(self, name, size, mean=0.0, deviation=0.2):
        centre = mean + (not self.spec.hybrid)
        self.tensors[name] = (self.normal([size], deviation, self.torch.float32) + centre).to(self.dtype)

    def layer(self, prefix, attention, split):
        for name in "input_layernorm", "post_attention_layernorm":
            self.norm(f"{prefix}{name}.weight", self.spec.hidden)
        if attention:
            self.attention(prefix + "self_attn.")
        else:
            self.gated_delta(prefix + "linear_attn.")
        if self.spec.experts:
            self.experts(prefix + "mlp.", split)
        else:
            self.swiglu(prefix + "mlp.", self.spec.ffn)

    def attention(self, prefix):
        spec = self.spec
        queries = spec.query_heads * spec.head_size
        self.linear(prefix + "q_proj.weight", queries * (1 + spec.hybrid), spec.hidden, gain=1.4)
        for name in "k_proj", "v_proj":
            self.linear(f"{prefix}{name}.weight", spec.kv_heads * spec.head_size, spec.hidden)
        # Attention averages many values; at the other layers' gain, its mistakes would hide in their rounding.
        self.linear(prefix + "o_proj.weight", spec.hidden, queries, gain=2)
        if spec.model_type != "llama":
            for name in "q_norm", "k_norm":
                self.norm(f"{prefix}{name}.weight", spec.head_size, mean=0.4, deviation=0.5)

    def gated_delta(self, prefix):
        torch, spec, heads = self.torch, self.spec, self.spec.value_heads
        keys, values = spec.key_heads * GDN_HEAD, heads * GDN_HEAD
        if spec.model_type == "qwen3_next":
            self.linear(prefix + "in_proj_qkvz.weight", 2 * keys + 2 * values, spec.hidden)
            self.plain(prefix + "in_proj_ba.weight", 2 * heads, spec.hidden)
        else:
            self.linear(prefix + "in_proj_qkv.weight", 2 * keys + values, spec.hidden)
            self.linear(prefix + "in_proj_z.weight", values, spec.hidden)
            self.plain(prefix + "in_proj_b.weight", heads, spec.hidden)
            self.plain(prefix + "in_proj_a.weight", heads, spec.hidden)
        self.linear(prefix + "out_proj.weight", spec.hidden, values, gain=0.25)
        self.plain(prefix + "conv1d.weight", 2 * keys + values, 1, 4)
        # The first head's keys are so short that the L2 norm's epsilon matters.
        self.tensors[prefix + "conv1d.weight"][keys : keys + GDN_HEAD] *= 2**-12
        # Heads remember from one token to a thousand.
        rates = torch.linspace(-7, 1, heads)[torch.randperm(heads, generator=self.random)]
        self.tensors[prefix + "dt_bias"] = rates.to(self.dtype)
        self.tensors[prefix + "A_log"] = self.normal([heads], 0.5, torch.float32)
        self.tensors[prefix + "norm.weight"] = self.normal([GDN_HEAD], 0.2, torch.float32) + 1

    def swiglu(self, prefix, width):
        self.linear(prefix + "gate_proj.weight", width, self.spec.hidden)
        self.linear(prefix + "up_proj.weight", width, self.spec.hidden)
        self.linear(prefix + "down_proj.weight", self.spec.hidden, width, gain=0.5)

    def experts(self, prefix, split):
        spec = self.spec
        self.plain(prefix + "gate.weight", spec.experts, spec.hidden, gain=2)
        self.plain(prefix + "shared_expert_gate.weight", 1, spec.hidden)
        self.swiglu(prefix + "shared_expert.", spec.ffn)
        if split:
            for expert in range(spec.experts):
                self.swiglu(f"{prefix}experts.{expert}.", spec.expert_width)
        else:
            self.linear(prefix + "experts.gate_up_proj", spec.experts, 2 * spec.expert_width, spec.hidden)
            self.linear(prefix + "experts.down_proj", spec.experts, spec.hidden, spec.expert_width, gain=0.5)

    def vision(self, prefix):
        depth, width, _, mlp = self.spec.vision
        block = {"norm1": [width], "norm2": [width], "attn.qkv": [3 * width, width], "attn.proj": [width, width]}
        block |= {"mlp.linear_fc1": [mlp, width], "mlp.linear_fc2": [width, mlp]}
        shapes = {f"blocks.{i}.{name}": shape for i in range(depth) for name, shape in block.items()}
        shapes |= {"patch_embed.proj": [width, 3, 2, 16, 16], "merger.norm": [width]}
        shapes |= {"merger.linear_fc1": [4 * width, 4 * width], "merger.linear_fc2": [self.spec.hidden, 4 * width]}
        for name, shape in shapes.items():
            if len(shape) == 1:
                self.norm(f"{prefix}{name}.weight", width, mean=1)
            else:
                # Sharp attention, and embeddings as large as the tokens' own.
                gain = {"attn.qkv": 1.6, "merger.linear_fc2": 0.2}.get(".".join(name.split(".")[-2:]), 1)
                self.plain(f"{prefix}{name}.weight", *shape, gain=gain / math.sqrt(math.prod(shape[1:-1])))
            deviation = 0.05 if name == "merger.linear_fc2" else 0.3
            self.tensors[f"{prefix}{name}.bias"] = self.normal(shape[:1], deviation, self.dtype)
        self.tensors[prefix + "pos_embed.weight"] = self.normal([2304, width], 0.5, self.dtype)


def expand_scales(scales, shape):
    """One fp32 scale for each element of a weight."""
    wide = scales.float().repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)
    return wide[..., : shape[-2], : shape[-1]]


def _write_weights(spec, folder):
    from safetensors.torch import save_file

    tensors = _Weights(spec).tensors
    if spec.shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    # Dealt out in turn, so that a weight and its scales lie in different files.
    files = {name: f"layers-{i % spec.shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    size = float(sum(tensor.nbytes for tensor in tensors.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(spec, folder):
    """The demo's, cut or padded with made-up words to `spec.tokens`."""
    tokenizer = json.loads((DEMO / "tokenizer.json").read_text())
    model = tokenizer["model"]
    vocabulary = {text: id for text, id in model["vocab"].items() if id < spec.tokens}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in vocabulary]
    model["vocab"] = vocabulary | {f"Ġw{id}": id for id in range(len(vocabulary), spec.tokens)}
    added = tokenizer["added_tokens"]
    assert len(added) == DEMO_ADDED_TOKENS
    added += [added[0] | {"content": text} for text in VISION_TOKENS.values()] * spec.multimodal
    for id, token in enumerate(added, spec.tokens):
        token["id"] = id
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in "tokenizer_config.json", "chat_template.jinja":
        shutil.copy(DEMO / name, folder)


def _write_processors(folder):
    """With Qwen's own limits."""
    common = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    common |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    video = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    image["image_processor_type"], video["video_processor_type"] = "Qwen2VLImageProcessorFast", "Qwen3VLVideoProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(common | image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(common | video))
    template = folder / "chat_template.jinja"
    template.write_text(RENDER_PARTS + template.read_text().replace("(m.content or '')", "render(m.content or '')"))


def checkpoint(spec):
    """The folder, which callers must not change."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    stem = f"{spec.model_type}-{hashlib.sha256(repr(spec).encode()).hexdigest()[:8]}"
    folder = CACHE / f"{stem}-{version}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{stem}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "config.json").exists():
            for stale in CACHE.glob(f"{stem}-*"):
                shutil.rmtree(stale)
            folder.mkdir()
            _write_weights(spec, folder)
            _write_tokenizer(spec, folder)
            if spec.multimodal:
                _write_processors(folder)
            (folder / "config.json").write_text(json.dumps(config(spec), indent=2))
    return folder


def reference_checkpoint(spec):
    """The same model in a form that transformers runs on any device."""
    return checkpoint(replace(spec, dequantized=spec.fp8))


if __name__ == "__main__":
    print(checkpoint(globals()[sys.argv[1]]))
