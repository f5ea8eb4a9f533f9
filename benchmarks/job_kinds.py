"""The kinds of whole job: how each one steps, who contends, and what is compared with stock."""

import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from job_losses import LOSSES
from torch import Tensor, nn

import ridgeline as rl
from ridgeline.bench.job import IMAGES, Inputs, Job, task_of
from ridgeline.bench.timing import Call

STOCK, CHECKPOINTED, STATIC = "stock", "checkpointed", "static"
COMPILE, LIGER, TRL, OURS = "torch.compile", "Liger", "TRL", "Ridgeline"
TORCHAO, OURS_COMPILED = "torchao", "Ridgeline+compile"
SAMPLED = 256  # elements of each gradient, or logits of each token, that are compared
# Too small to set the contenders' weights apart. The time of a step does not depend on it.
LEARNING_RATE = 1e-6
# The fields of a config that a tiny job changes, where the config has them.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "image_size": 32,
    "vocab_size": 512,
    "pad_token_id": 0,
}


def apply_liger(model: Any) -> None:
    """As `Trainer(use_liger_kernel=True)` does."""
    if model.device.type != "cuda" or not find_spec("liger_kernel"):
        raise NotImplementedError("it needs a GPU, and `pip install liger-kernel`")
    from liger_kernel.transformers import monkey_patch

    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise NotImplementedError(f"it has no kernels for {model.config.model_type}")
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    monkey_patch._apply_liger_kernel_to_instance(base)


def apply_torchao(model: Any) -> None:
    """Its float8 training with the defaults, compiled. The head is left out."""
    if model.device.type != "cuda" or not find_spec("torchao"):
        raise NotImplementedError("it needs a GPU, and `pip install torchao`")
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model.get_decoder())
    model.compile()


def quantize_to_nf4(model: Any) -> None:
    """As `from_pretrained` does with `load_in_4bit` and double quantisation."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    decoder, options = model.get_decoder(), {"quant_type": "nf4", "compress_statistics": True}
    for name in [name for name, x in decoder.named_modules() if type(x) is nn.Linear]:
        old = decoder.get_submodule(name)
        new = Linear4bit(*old.weight.shape[::-1], False, model.dtype, device="meta", **options)
        new.weight, new.bias = Params4bit(old.weight.data, module=new, **options), old.bias
        decoder.set_submodule(name, new.to(model.device))
    model.is_loaded_in_4bit = True


# What each contender's user does to a model.
CONTENDERS: dict[str, Callable[[Any], object]] = {
    STOCK: lambda model: None,
    CHECKPOINTED: lambda model: model.gradient_checkpointing_enable(),
    STATIC: lambda model: model.generation_config.update(cache_implementation="static"),
    COMPILE: lambda model: model.compile(),
    LIGER: apply_liger,
    TORCHAO: apply_torchao,
    OURS: lambda model: rl.kernelize(model),
    OURS_COMPILED: lambda model: rl.kernelize(model).compile(),
}


@dataclass(frozen=True)
class Step(Job):
    """Forward with labels, and backward. `source` may also be a model type, such as "smollm3".

    Args:
        changes: New values for fields of the model's config.
        contenders: The others are verified against the first.
    """

    changes: Mapping[str, Any] = field(default_factory=dict)
    contenders: tuple[str, ...] = (STOCK, COMPILE, LIGER, OURS)

    @property
    def steps_a_call(self) -> int:
        """What the time of a call is divided by."""
        return 1

    def tiny(self) -> Self:
        """The same job at a size that takes a CPU a moment."""
        return replace(self, batch=min(self.batch, 4), tokens=32, changes=TINY)

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING

        is_type = self.source in CONFIG_MAPPING and not Path(self.source).is_dir()
        config = CONFIG_MAPPING[self.source]() if is_type else super().config()
        if (text := getattr(config, "text_config", None)) is not None:
            config.text_config = self._changed(text)
            return config
        return self._changed(config)

    def _changed(self, config: Any) -> Any:
        fields = config.to_dict()
        changes = {config.attribute_map.get(name, name): x for name, x in self.changes.items()}
        # Contenders would not draw the same masks, so a job with dropout could not be verified.
        changes |= {name: 0.0 for name, x in fields.items() if "drop" in name and type(x) is float}
        if layers := self.changes.get("num_hidden_layers"):
            for name in fields.keys() & {"layer_types", "no_rope_layers"}:
                fields[name] = fields[name] and fields[name][:layers]
        if (width := changes.get("head_dim")) and "mrope_section" in str(fields):
            fields["rope_parameters"]["mrope_section"] = [width // 4, width // 8, width // 8]
        changed = {name: new for name, new in changes.items() if fields.get(name)}
        return type(config).from_dict(fields | changed) if changed else config

    def inputs(self, model: Any, device: torch.device) -> Inputs:
        reads_images = task_of(model.config) == IMAGES
        return Job.inputs(replace(self, tokens=None) if reads_images else self, model, device)

    def apply(self, contender: str, model: Any) -> None:
        """Changes the model in place. Raises NotImplementedError if the contender cannot run."""
        CONTENDERS[contender](model)

    def backward(self, model: Any, inputs: Inputs) -> Tensor:
        """Leaves the gradients on the weights, and gives the loss."""
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()

    def rehearsal(self, model: Any, inputs: Inputs, step: Call) -> Call:
        """Like the `step`, but it leaves the weights as they are."""
        return step

    def results(self, model: Any, inputs: Inputs) -> dict[str, list[float]]:
        """What a step computes, cut down to be sent to another process."""
        loss = self.backward(model, inputs)
        weights = [weight for _, weight in sorted(model.named_parameters())]
        gradients = [weight.grad.flatten() for weight in weights if weight.grad is not None]
        model.zero_grad()
        norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
        samples = [each[:: len(each) // SAMPLED | 1].float() for each in gradients]
        return {
            "loss": [loss.item()],
            "gradient_norm": [torch.stack(norms).norm().item()],
            "gradients": torch.cat(samples).tolist(),
        }


@dataclass(frozen=True)
class Float8(Step):
    """The products are in float8, and only stock's stay in bfloat16."""

    contenders: tuple[str, ...] = (STOCK, TORCHAO, OURS)

    def apply(self, contender: str, model: Any) -> None:
        if contender == OURS:
            rl.kernelize(model, precision="float8")
        else:
            super().apply(contender, model)


class Varied(Step):
    """Each call has another length, from `tokens` down to half as many, and then round again."""

    def _batches(self, inputs: Inputs) -> list[Inputs]:
        tokens, cut = inputs["labels"].shape[1], ("input_ids", "labels")
        lengths = range(tokens, tokens // 2, -1)
        return [inputs | {x: inputs[x][:, :n].contiguous() for x in cut} for n in lengths]

    def step(self, model: Any, inputs: Inputs) -> Call:
        steps = cycle([Step.step(self, model, batch) for batch in self._batches(inputs)])
        return lambda: next(steps)()

    def results(self, model: Any, inputs: Inputs) -> dict[str, list[float]]:
        return super().results(model, self._batches(inputs)[-1])


class Padded(Step):
    """The sequences' real lengths rise evenly to `tokens`, and they are padded on the right."""

    def inputs(self, model: Any, device: torch.device) -> Inputs:
        inputs = super().inputs(model, device)
        batch, tokens = inputs["labels"].shape
        lengths = torch.arange(1, batch + 1, device=device) * tokens // batch
        is_real = torch.arange(tokens, device=device) < lengths[:, None]
        labels = inputs["labels"].where(is_real, -100)
        return {**inputs, "attention_mask": is_real.long(), "labels": labels}


class Packed(Step):
    """Eight sequences and a short rest lie end to end in each row, told apart by position_ids."""

    def inputs(self, model: Any, device: torch.device) -> Inputs:
        inputs = super().inputs(model, device)
        batch, tokens = inputs["labels"].shape
        positions = torch.arange(tokens, device=device).repeat(batch, 1) % max(2, tokens // 8 - 1)
        labels = inputs["labels"].where(positions > 0, -100)
        return {**inputs, "position_ids": positions, "labels": labels}


@dataclass(frozen=True)
class AdamW(Step):
    """A step, then clipping and PyTorch's fused AdamW. Float32 weights run under autocast.

    Args:
        lora_rank: If given, only PEFT's adapters on all linear layers are trained.
        nf4: Whether those layers hold bitsandbytes' NF4 weights, as in QLoRA.
    """

    lora_rank: int | None = None
    nf4: bool = False

    def load(self, device: torch.device) -> tuple[Any, Inputs]:
        model, inputs = super().load(device)
        if self.nf4:
            quantize_to_nf4(model)
        if self.lora_rank:
            from peft import LoraConfig, get_peft_model

            # With the usual zeros in B, there would be no gradient of A to verify.
            options = {"target_modules": "all-linear", "init_lora_weights": False}
            model = get_peft_model(model, LoraConfig(r=self.lora_rank, **options))
        return model, inputs

    def backward(self, model: Any, inputs: Inputs) -> Tensor:
        with torch.autocast(model.device.type, torch.bfloat16, self.dtype == torch.float32):
            loss = model(**inputs).loss
        loss.backward()
        return loss.detach()

    def rehearsal(self, model: Any, inputs: Inputs, step: Call) -> Call:
        return lambda: (self.backward(model, inputs), model.zero_grad())

    def step(self, model: Any, inputs: Inputs) -> Call:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

        def step() -> None:
            self.backward(model, inputs)
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step


class OurAdamW(AdamW):
    """Ridgeline also brings its optimizer, with the clipping folded in."""

    def step(self, model: Any, inputs: Inputs) -> Call:
        theirs = super().step(model, inputs)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = rl.optim.AdamW(trained, LEARNING_RATE, max_grad_norm=1.0)

        def ours() -> None:
            self.backward(model, inputs)
            optimizer.step()
            optimizer.zero_grad()

        # The contender is applied after this has returned.
        is_ours = cache(lambda: bool(rl.get_kernelized_layers(model).layers))
        return lambda: ours() if is_ours() else theirs()


@dataclass(frozen=True)
class ThroughTrainer(Step):
    """Three steps of transformers' `Trainer(bf16=True)`, with its set-up."""

    contenders: tuple[str, ...] = (STOCK, LIGER, OURS)
    steps_a_call = 3

    def rehearsal(self, model: Any, inputs: Inputs, step: Call) -> Call:
        return Step.step(self, model, inputs)

    def step(self, model: Any, inputs: Inputs) -> Call:
        from transformers import PrinterCallback, Trainer, TrainingArguments

        rows = [{"input_ids": row, "labels": row} for row in inputs["input_ids"].cpu()]

        def train() -> None:
            with tempfile.TemporaryDirectory() as folder:
                arguments = TrainingArguments(
                    folder,
                    bf16=True,
                    use_cpu=model.device.type == "cpu",
                    learning_rate=LEARNING_RATE,
                    max_steps=self.steps_a_call,
                    per_device_train_batch_size=len(rows),
                    save_strategy="no",
                    report_to="none",
                    disable_tqdm=True,
                )
                trainer = Trainer(model, arguments, train_dataset=rows)
                trainer.remove_callback(PrinterCallback)
                trainer.train()
                trainer.optimizer.state.clear()

        return train


@dataclass(frozen=True)
class Decoding(Step):
    """Greedy `generate` after a prompt of `tokens`. The prompt's pass counts as one step."""

    train: bool = False
    contenders: tuple[str, ...] = (STOCK, STATIC, LIGER, OURS)
    new_tokens: int = 128

    @property
    def steps_a_call(self) -> int:
        return self.new_tokens

    def tiny(self) -> Self:
        return replace(super().tiny(), new_tokens=4)

    @torch.no_grad()
    def results(self, model: Any, inputs: Inputs) -> dict[str, list[float]]:
        """Random weights give near ties, so two right decoders need not choose the same tokens.

        The prompt's logits are compared instead. Each new token then has to be about the likeliest
        in one pass over the whole text, on a scale from the mean logit (0) to the largest (1).
        """
        length, logits, ranks = inputs["input_ids"].shape[1], [], []
        for text in self.step(model, inputs)():
            scores = model(input_ids=text[None, :-1], use_cache=False).logits[0].float()
            logits += scores[:length, :SAMPLED].flatten().tolist()
            scores = scores[length - 1 :] - scores[length - 1 :].mean(1, keepdim=True)
            ranks.append(scores.gather(1, text[length:, None])[:, 0] / scores.amax(1))
        worst = torch.cat(ranks).min().item() if len(ranks[0]) == self.new_tokens else math.nan
        return {"logits": logits, "worst_choice": [worst]}


class Head(nn.Module):
    """Hidden states and a head's weight, which a contender's function turns into a loss."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.x, self.weight = nn.Parameter(x), nn.Parameter(weight)

    def forward(self, **inputs: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=self.function(self.x, self.weight, **inputs))


@dataclass(frozen=True)
class Loss(Step):
    """A post-training loss from hidden states and a head, and its backward. `source` names it."""

    batch: int = 1
    contenders: tuple[str, ...] = (STOCK, COMPILE, TRL, LIGER, OURS)
    width: int = 2048
    classes: int = 128256

    def tiny(self) -> Self:
        return replace(self, tokens=32, width=64, classes=512)

    def load(self, device: torch.device) -> tuple[Any, Inputs]:
        def draw() -> tuple[Tensor, Tensor]:
            weight = torch.randn(self.classes, self.width, dtype=self.dtype) * self.width**-0.5
            return torch.randn(self.batch * self.tokens, self.width, dtype=self.dtype), weight

        torch.manual_seed(0)
        with device:
            head = Head(*draw())
            if self.source == "divergence":
                return head, dict(zip(("teacher_x", "teacher_weight"), draw(), strict=True))
            return head, {"target": torch.randint(self.classes, head.x.shape[:1])}

    def apply(self, contender: str, model: Any) -> None:
        functions = LOSSES[self.source]
        if contender == COMPILE:
            model.function = torch.compile(functions[STOCK])
        elif contender not in functions:
            raise NotImplementedError("it has no such loss")
        elif contender == LIGER and not (model.x.is_cuda and find_spec("liger_kernel")):
            raise NotImplementedError("it needs a GPU, and `pip install liger-kernel`")
        elif contender == TRL and not find_spec("trl"):
            raise NotImplementedError("it needs `pip install trl`")
        else:
            model.function = functions[contender]
