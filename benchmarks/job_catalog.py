"""The whole jobs, by name. The folders beside this file hold their models' configs."""

from pathlib import Path

import torch
from job_kinds import (
    CHECKPOINTED,
    COMPILE,
    LIGER,
    OURS,
    OURS_COMPILED,
    STOCK,
    AdamW,
    Decoding,
    Float8,
    Loss,
    OurAdamW,
    Packed,
    Padded,
    Step,
    ThroughTrainer,
    Varied,
)

HERE = Path(__file__).parent
LLAMA_1B, LLAMA_8B = str(HERE / "reference-model"), str(HERE / "llama-8b")
QWEN, GEMMA = str(HERE / "qwen3-0.6b"), str(HERE / "gemma3-1b")
QWEN_MOE, GPT_OSS = str(HERE / "qwen3-30b-a3b"), str(HERE / "gpt-oss-20b")
AT_LLAMAS_SIZE = ("smollm3", "olmo3", "glm4", "qwen2.5-vl")

# The two numbers after a model are the batch and the tokens.
JOBS: dict[str, Step] = {
    "step": Step(LLAMA_1B, 4, 2048, contenders=(STOCK, COMPILE, LIGER, OURS, OURS_COMPILED)),
    "step8b": Step(LLAMA_8B, 2, 4096, changes={"num_hidden_layers": 8}),
    "step-float8": Float8(LLAMA_1B, 4, 2048),
    "step8b-float8": Float8(LLAMA_8B, 2, 4096, changes={"num_hidden_layers": 8}),
    "adamw": AdamW(LLAMA_1B, 4, 2048),
    "amp": AdamW(LLAMA_1B, 4, 2048, torch.float32),
    "amp-optimizer": OurAdamW(LLAMA_1B, 4, 2048, torch.float32),
    "trainer": ThroughTrainer(LLAMA_1B, 4, 2048),
    "long": Step(
        LLAMA_1B,
        1,
        32768,
        changes={"max_position_embeddings": 32768},
        contenders=(CHECKPOINTED, COMPILE, LIGER, OURS),  # stock would need some 100 GiB
    ),
    "padded": Padded(LLAMA_1B, 4, 2048),
    "packed": Packed(LLAMA_1B, 1, 8192),
    "gemma": Step(GEMMA, 4, 2048),
    "qwen": Step(QWEN, 4, 2048),
    **{name: Step(str(HERE / f"{name}-1b"), 4, 2048) for name in AT_LLAMAS_SIZE},
    "small": Step(QWEN, 2, 256),
    "small-varied": Varied(QWEN, 2, 256),
    "lora": AdamW(LLAMA_8B, 2, 2048, lora_rank=16),
    "lora-nf4": AdamW(LLAMA_8B, 2, 2048, lora_rank=16, nf4=True),
    "lora1b": AdamW(LLAMA_1B, 4, 2048, lora_rank=16),
    "moe": Step(QWEN_MOE, 4, 2048, changes={"num_hidden_layers": 4}),
    "gptoss": Step(GPT_OSS, 2, 2048, changes={"num_hidden_layers": 2}),
    "decode1b": Decoding(LLAMA_1B, 1, 128),
    "decode8b": Decoding(LLAMA_8B, 1, 128),
    "decode1b32": Decoding(LLAMA_1B, 32, 128),
    "decodeqwen": Decoding(QWEN, 1, 128),
    "decodegemma": Decoding(GEMMA, 1, 128),
    "decodemoe": Decoding(QWEN_MOE, 1, 128, changes={"num_hidden_layers": 12}),
    "logprobs8b": Loss("log-probabilities", tokens=8192, width=4096, classes=131072),
    "logprobs1b": Loss("log-probabilities", tokens=4096, width=2048, classes=128256),
    "divergence8b": Loss("divergence", tokens=8192, width=4096, classes=131072),
    "divergence1b": Loss("divergence", tokens=4096, width=2048, classes=128256),
}
