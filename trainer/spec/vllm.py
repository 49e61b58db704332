"""Holds the values of vLLM's options with which it answers as a run was scored."""

RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512  # the only values of --max-lora-rank
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
NOT_IN_FP16 = "gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2"  # model types that it refuses so
GREEDY = {"temperature": 0, "repetition_penalty": 1}


def max_lora_rank(rank: int) -> int:
    return next((each for each in RANKS if each >= rank), RANKS[-1])
