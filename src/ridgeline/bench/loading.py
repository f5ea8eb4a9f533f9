"""Loads a language model, and real text for it to read."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentValueError, SetupError

_TEXT = Path(__file__).with_name("text.txt")


def _check_folder(source: str, random_weights: bool) -> None:
    path = Path(source)
    if not path.is_dir():
        if path.exists() or path.is_absolute() or source.startswith(".") or source.count("/") > 1:
            raise ArgumentValueError(
                f"{source} is neither a model folder nor a Hub id (owner/name)"
            )
    elif not (path / "config.json").is_file():
        raise ArgumentValueError(f"{source} holds no config.json")
    elif not random_weights and not any([*path.glob("*.safetensors"), *path.glob("*.bin")]):
        raise ArgumentValueError(f"{source} holds no weights; --random-weights measures its config")


def load(
    source: str, dtype: torch.dtype, device: torch.device, random_weights: bool
) -> tuple[Any, Tensor]:
    """The model and the text's tokens. With random weights, the text's bytes are the tokens."""
    _check_folder(source, random_weights)
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging
    except ImportError:
        raise SetupError("speedup needs transformers: pip install transformers") from None
    logging.set_verbosity_error()
    text = " ".join(_TEXT.read_text(encoding="utf-8").split())
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if random_weights:
            torch.manual_seed(0)
            with device:
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
            vocabulary = model.get_input_embeddings().num_embeddings
            return model, torch.tensor(list(text.encode()), device=device) % vocabulary
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False)
        tokens = AutoTokenizer.from_pretrained(source, trust_remote_code=False)(text)["input_ids"]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # transformers and the Hub client have no common base
        unknown = "its config has the unknown value " * isinstance(error, KeyError)
        cause = unknown + " ".join(str(error).split())[:400]
        raise ArgumentValueError(f"{source} does not load as a language model: {cause}") from error
    return model.to(device), torch.tensor(tokens, device=device)
