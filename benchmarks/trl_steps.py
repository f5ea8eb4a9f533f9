"""A step of TRL's DPOTrainer or GRPOTrainer, stock and kernelized, with LoRA on random weights.

python benchmarks/trl_steps.py dpo grpo

DPO takes 4 pairs of up to 1024 tokens. GRPO samples 32 completions of 256 tokens, with no vLLM. All
else is TRL's default, so the steps run under autocast and gradient checkpointing. The first few
also record and trace the layers, so the time is a median, and the JSON report has each step's.
"""

import argparse
import gc
import json
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from job_catalog import LLAMA_1B
from job_kinds import LEARNING_RATE, TINY

import ridgeline as rl
from ridgeline.bench import machine

CONTENDERS = {"stock": lambda model: model, "Ridgeline": rl.kernelize}
WARM_UP = 1  # steps
LOGGED = ("loss", "entropy", "grad_norm")


class Clock(transformers.TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device, self.ends = device, list[float]()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.ends.append(time.perf_counter())


def tokenizer_of(size: int) -> Any:
    words = tokenizers.models.WordLevel({f"<{at}>": at for at in range(size)}, "<0>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<0>", eos_token="<1>"
    )


def make_trainer(kind: str, model: Any, steps: int, folder: str, unit: int) -> Any:
    """Lengths are multiples of `unit`."""
    generator, size = torch.Generator().manual_seed(0), model.config.vocab_size

    def text(fewest: int, most: int) -> str:
        length = int(torch.randint(fewest * unit, most * unit, (), generator=generator))
        return "".join(
            f" <{x}>" for x in torch.randint(2, size, (length,), generator=generator).tolist()
        )

    rows = [{"prompt": text(2, 4)} for _ in range(4 * steps)]
    options: dict[str, Any] = {
        "use_cpu": model.device.type == "cpu",
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    given = {"processing_class": tokenizer_of(size)}
    given["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if kind == "dpo":
        rows = [row | {"chosen": text(8, 12), "rejected": text(8, 12)} for row in rows]
        config = trl.DPOConfig(folder, per_device_train_batch_size=4, **options)
        return trl.DPOTrainer(
            model, args=config, train_dataset=datasets.Dataset.from_list(rows), **given
        )

    def length(completions: list[str], **_: Any) -> list[float]:
        return [float(len(completion)) for completion in completions]

    config = trl.GRPOConfig(
        folder, per_device_train_batch_size=32, max_completion_length=4 * unit, **options
    )
    return trl.GRPOTrainer(model, length, config, datasets.Dataset.from_list(rows), **given)


def measure(
    kind: str, contender: str, device: torch.device, steps: int, tiny: bool
) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(LLAMA_1B)
    config.update({name: x for name, x in TINY.items() if tiny and hasattr(config, name)})
    config.update({"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1})
    gc.collect()
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(
            kind, CONTENDERS[contender](model), WARM_UP + steps, folder, 4 if tiny else 64
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock := Clock(device))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        trainer.train()
    times = [1e3 * (end - start) for start, end in pairwise(clock.ends[WARM_UP - 1 :])]
    return {
        "ms": statistics.median(times),
        "each_ms": times,
        "peak_gib": torch.cuda.max_memory_allocated(device) / 2**30
        if device.type == "cuda"
        else None,
        "first_step": {name: trainer.state.log_history[0][name] for name in LOGGED},
    }


def line(results: dict[str, Any]) -> str:
    memory = "" if results["peak_gib"] is None else f"{results['peak_gib']:5.1f} GiB"
    first = ", ".join(f"{name} {value:.6g}" for name, value in results["first_step"].items())
    return f"{results['ms']:8.1f} ms {memory}   first step: {first}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="+", choices=["dpo", "grpo"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tiny", action="store_true", help="sizes that take a CPU a moment")
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = machine.pick_device(options.device)
    datasets.disable_progress_bars()
    cases: dict[str, Any] = {kind: {} for kind in options.trainers}
    for kind, results in cases.items():
        for name in CONTENDERS:
            results[name] = measure(kind, name, device, options.steps, options.tiny)
            print(f"{kind:5} {name:10} {line(results[name])}", flush=True)
    if options.json:
        report = {"format": 1, "kind": "trl_steps", "machine": machine.describe(device)}
        options.json.write_text(json.dumps(report | {"cases": cases}, indent=2) + "\n")


if __name__ == "__main__":
    main()
