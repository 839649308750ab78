"""The shapes of Qwen's checkpoints that the GPU check times."""

from dataclasses import replace

from tests.support.checkpoints import QWEN_0_8B

QWEN_9B = replace(QWEN_0_8B, hidden=4096, layers=32, query_heads=16, kv_heads=4, value_heads=32, ffn=12288, tied=False)
QWEN_9B = replace(QWEN_9B, vision=(27, 1152, 16, 4304))
QWEN_27B = replace(QWEN_9B, hidden=5120, layers=64, query_heads=24, value_heads=48, ffn=17408)
QWEN_35B = replace(QWEN_9B, model_type="qwen3_5_moe", hidden=2048, layers=40, kv_heads=2, ffn=512)
QWEN_35B = replace(QWEN_35B, experts=256, experts_per_token=8, expert_width=512)

QWEN_27B_FP8 = replace(QWEN_27B, fp8=True)
QWEN_35B_FP8 = replace(QWEN_35B, fp8=True, split_experts=tuple(range(QWEN_35B.layers)))
