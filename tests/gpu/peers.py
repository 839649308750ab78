"""Times what PyTorch and fla offer for the ops that gpu_benchmark reports, at the same shapes.

They do less than Mekong's ops: no SwiGLU, routing, gather, combine, convolution, norms or pages, no shared expert,
and FP8 inputs come ready. Experts are always in bf16.
"""

import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import normalize, scaled_dot_product_attention

ON_GPU = torch.cuda.is_available()
COLD_BYTES = 200e6 if ON_GPU else 0  # well past the L2 cache


def rand(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def copies(make):
    """Enough operands, at most 32, that each comes from memory."""
    made = [make()]
    while len(made) < 32 and len(made) * sum(part.nbytes for part in made[0]) < COLD_BYTES:
        made.append(make())
    return made


def linear(rows, outputs, columns, fp8, **_):
    x = rand(rows, columns)
    if not (fp8 and ON_GPU and rows % 4 == 0 and outputs % 128 == 0):
        return "torch bf16", [lambda w=w: x @ w.T for (w,) in copies(lambda: [rand(outputs, columns)])]
    x, blocks = x.to(torch.float8_e4m3fn), columns // 128
    scales = torch.rand(blocks, rows).T, torch.rand(outputs // 128, blocks).T
    weights = copies(lambda: [rand(outputs, columns).to(x.dtype)])
    return "torch FP8", [lambda w=w: torch._scaled_mm(x, w.T, *scales, out_dtype=torch.bfloat16) for (w,) in weights]


def experts(rows, held, experts, per_token, width, columns, **_):
    up, down = rand(held, 2 * width, columns), rand(held, columns, width)

    def routed():
        choices = torch.rand(rows, experts).topk(per_token).indices.flatten()
        ends = torch.bincount(choices, minlength=experts)[:held].cumsum(0).int()
        x, hidden = (rand(max(int(ends[-1]), 1), size) for size in (columns, width))
        return lambda: (torch._grouped_mm(x, up.mT, ends), torch._grouped_mm(hidden, down.mT, ends))

    return "torch grouped", [routed() for _ in range(8)]


def attention(rows, streams, context, heads, shared_heads, size, phase, **_):
    q = rand(streams, heads, rows // streams, size)
    pages = copies(lambda: [rand(streams, shared_heads, context + rows // streams, size) for _ in "kv"])

    def run(k, v):
        order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(order, set_priority=True):
            scaled_dot_product_attention(q, k, v, is_causal=phase == "prefill", enable_gqa=True)

    return "torch SDPA", [lambda pair=pair: run(*pair) for pair in pages]


def gated_delta(rows, streams, heads, shared_heads, size, phase, **_):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    batch = streams, rows // streams
    q, k = (normalize(rand(*batch, shared_heads, size), dim=-1) for _ in "qk")
    inputs = {"v": rand(*batch, heads, size), "g": -torch.rand(*batch, heads) / 10, "beta": torch.rand(*batch, heads)}
    rule = chunk_gated_delta_rule if phase == "prefill" else fused_recurrent_gated_delta_rule
    states = copies(lambda: [torch.randn(streams, heads, size, size)])
    return "fla", [lambda s=s: rule(q, k, **inputs, initial_state=s, output_final_state=True) for (s,) in states]


def milliseconds(calls):
    """Of one call: the median of 5 rounds of them all, in a CUDA graph where there is a GPU."""

    def run():
        for call in calls * (8 // len(calls) or 1):
            call()

    count = len(calls) * (8 // len(calls) or 1)
    run()
    if not ON_GPU:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3 / count
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return sorted(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))[2] / count


PEERS = {"Linear": linear, "Experts": experts, "Attention": attention, "GatedDelta": gated_delta}


def describe(row):
    """The peer's time and name, or why it has none."""
    if row["op"] not in PEERS:
        return ""
    try:
        with torch.device("cuda" if ON_GPU else "cpu"), torch.no_grad():
            name, calls = PEERS[row["op"]](**row)
            return f"{milliseconds(calls):8.4f} {name}"
    except Exception as error:
        return f"failed: {str(error).splitlines()[0][:60]}"
    finally:
        torch.cuda.empty_cache()
