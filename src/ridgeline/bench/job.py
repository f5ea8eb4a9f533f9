"""A whole job: a model of transformers, its inputs, and one step on them.

`ridgeline speedup`, the repository's benchmarks and the tests all load and step a model here.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch

from ..errors import ArgumentValueError, SetupError
from ..hub.files import explaining_json
from .timing import Call

Inputs: TypeAlias = dict[str, Any]  # the keyword arguments of a model's forward

CAUSAL, MASKED, IMAGES = "CausalLM", "MaskedLM", "ImageClassification"
VISION_LANGUAGE = "ImageTextToText"  # a job gives it text alone
_TEXT = Path(__file__).with_name("text.txt")


def task_of(config: Any) -> str:
    """What a model with this config does, as the end of its auto class's name."""
    import transformers

    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return IMAGES
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not is_causal:
        return VISION_LANGUAGE
    decodes = any(getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder"))
    can_mask = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return MASKED if can_mask and not decodes else CAUSAL


def _longest_sequence(model: Any) -> int | None:
    """RoBERTa and its kin count positions from past their padding's index."""
    longest = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return longest if longest is None or padding is None else longest - padding - 1


@dataclass(frozen=True)
class Job:
    """A forward pass; with `train` also a backward; or with `new_tokens` a call of `generate`.

    Args:
        source: A Hub id, or a model's folder.
        batch: Sequences or images. The default suits the device.
        tokens: The length of each sequence. The default suits the device and the model.
        dtype: Of the weights.
        train: Whether there is a backward.
        random_weights: Whether to read only the config, and draw the weights and the tokens.
        new_tokens: How many follow the prompt, by greedy search and with no end token.
    """

    source: str
    batch: int | None = None
    tokens: int | None = None
    dtype: torch.dtype = torch.bfloat16
    train: bool = True
    random_weights: bool = True
    new_tokens: int = 0

    def config(self) -> Any:
        """Reads the model's config. No code from its repository runs."""
        from transformers import AutoConfig

        path, source = Path(self.source), self.source
        if not path.is_dir():
            if path.exists() or source.startswith((".", "/")) or source.count("/") > 1:
                raise ArgumentValueError(
                    f"{source} is neither a model folder nor a Hub id (owner/name)"
                )
        elif not (path / "config.json").is_file():
            raise ArgumentValueError(f"{source} holds no config.json")
        elif not (self.random_weights or any([*path.glob("*.safetensors"), *path.glob("*.bin")])):
            raise ArgumentValueError(
                f"{source} holds no weights; --random-weights measures its config"
            )
        return AutoConfig.from_pretrained(source, trust_remote_code=False)

    def load(self, device: torch.device) -> tuple[Any, Inputs]:
        """Gives the stock model and its inputs on `device`, the same ones in every process."""
        try:
            import transformers
        except ImportError:
            raise SetupError("speedup needs transformers: pip install transformers") from None
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        try:
            with explaining_json(self.source):
                config = self.config()
                auto = getattr(transformers, f"AutoModelFor{task_of(config)}")
                if self.random_weights:
                    with device:
                        model = auto.from_config(config, dtype=self.dtype)
                else:
                    model = auto.from_pretrained(
                        self.source, dtype=self.dtype, trust_remote_code=False
                    )
                inputs = self.inputs(model, device)
        except (torch.OutOfMemoryError, ArgumentValueError):
            raise
        except Exception as error:  # transformers and the Hub client have no common base
            unknown = "its config has the unknown value " * isinstance(error, KeyError)
            cause = unknown + " ".join(str(error).split())[:400]
            raise ArgumentValueError(
                f"{self.source} does not load as a language model or an image classifier: {cause}"
            ) from error
        if self.new_tokens:
            model.generation_config.update(eos_token_id=None, pad_token_id=0)
        return model.to(device).train(self.train), inputs

    def inputs(self, model: Any, device: torch.device) -> Inputs:
        """Gives tokens (batch, length) or pixels (batch, channels, height, width), then labels."""
        on_gpu, task = device.type == "cuda", task_of(model.config)
        if self.new_tokens and task in (IMAGES, MASKED):
            raise ArgumentValueError(f"--generate: {self.source} does not generate text")
        if task == IMAGES:
            pixels = self._pixels(model.config, self.batch or (64 if on_gpu else 1), device)
            labels = torch.randint(model.config.num_labels, pixels.shape[:1], device=device)
            inputs: Inputs = {"pixel_values": pixels}
        else:
            labels = tokens = self._tokens(model, self.batch or (4 if on_gpu else 1), device)
            inputs = {"input_ids": tokens, **({"use_cache": False} if task != MASKED else {})}
            if task == MASKED:  # about 15% are predicted, as in BERT's training
                labels = tokens.where(torch.arange(tokens.shape[1], device=device) % 7 == 0, -100)
        return {**inputs, "labels": labels} if self.train else inputs

    def _pixels(self, config: Any, batch: int, device: torch.device) -> torch.Tensor:
        if self.tokens:
            raise ArgumentValueError(f"--tokens: {self.source} reads images, of a size of its own")
        config = getattr(config, "vision_config", config)
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        channels = getattr(config, "num_channels", 3)
        return torch.randn(batch, channels, *sides, dtype=self.dtype, device=device)

    def _tokens(self, model: Any, batch: int, device: torch.device) -> torch.Tensor:
        from transformers import AutoTokenizer

        wanted = self.tokens or (2048 if device.type == "cuda" else 128)
        longest = _longest_sequence(model)
        length = min(wanted, longest - self.new_tokens) if longest else wanted
        if self.tokens and length < wanted:
            raise ArgumentValueError(
                f"--tokens: expected at most {length} for this model, got {wanted}"
            )
        if self.random_weights:
            vocabulary = model.get_input_embeddings().num_embeddings
            return torch.randint(vocabulary, (batch, length), device=device)
        tokenizer = AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        text = tokenizer(" ".join(_TEXT.read_text(encoding="utf-8").split()))["input_ids"]
        repeated = text * (batch * length // len(text) + 1)
        return torch.tensor(repeated[: batch * length], device=device).view(batch, length)

    def step(self, model: Any, inputs: Inputs) -> Call:
        """Gives the call to time. It leaves no gradients behind."""
        if self.new_tokens:
            return partial(self.generate, model, inputs["input_ids"])
        return partial(_step, model, inputs, self.train)

    def generate(self, model: Any, prompt: torch.Tensor, **more: Any) -> Any:
        """Calls the model's own, with any further options."""
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": self.new_tokens}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options | more)


def _step(model: Any, inputs: Inputs, train: bool) -> None:
    with torch.set_grad_enabled(train):
        output = model(**inputs)
        if train:
            output.loss.backward()
            model.zero_grad()
