"""Small models and batches for attention inside `kernelize`, and a view of what it then runs."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ridgeline.blocks import attention, masks
from tests.support import twins
from tests.support.twins import SIZES, gradients, tiny

WINDOW = {"sliding_window": 8}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
# With every expert chosen, rounding cannot change the choice.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": ("llama", {}),
    "llama eager": ("llama", {"attn_implementation": "eager"}),
    "mistral": ("mistral", WINDOW),
    "gemma2 eager": (
        "gemma2",
        ALTERNATING | {"attn_implementation": "eager", "attn_logit_softcapping": 0.5},
    ),
    "gemma3": ("gemma3_text", ALTERNATING),
    "gpt_oss": ("gpt_oss", ALTERNATING | EXPERTS),
}


def model_of(device, name="llama", **more):
    family, settings = FAMILIES.get(name, (name, {}))
    return tiny(device, family, **settings | more)


def padded(device, spans, length):
    """Each row is real from its span's start to its end, and has labels there."""
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, SIZES[device]["vocab_size"], (len(spans), length), generator=seeded)
    start, end = torch.tensor(spans).T[..., None]
    real = (start <= torch.arange(length)) & (torch.arange(length) < end)
    given = {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real, -100)}
    return {name: x.to(device) for name, x in given.items()} | {"use_cache": False}


def trained(model, given):
    output = model(**given)
    output.loss.backward()
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **gradients(model)}


def compare(scenario, model):
    """In 16 bits, the error of a handful of numbers, as the sinks' gradient is, says little."""

    def without_handfuls(model, kernelize):
        found = scenario(model, kernelize)
        return {name: x for name, x in found.items() if not x.ndim or x.numel() > 8}

    is_exact = twins.DTYPES[model.device.type] == torch.float32
    # cuDNN alone gives a query that sees no key something other than zeros.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return twins.compare(scenario if is_exact else without_handfuls, model)


class Calls(list):
    """The queries' shape and the options of each call of the op."""

    matrices = 0  # of lazy masks, that were built


@pytest.fixture
def calls(monkeypatch):
    """A CPU takes ranges as a GPU does. The probes, with a length of their own, are left out."""
    found, real, build = Calls(), attention.attention, masks._Matrix.compute

    def attend(q, k, v, **options):
        found.extend([(q.shape, options)] * (q.shape[:3] != (2, 48, 2)))
        return real(q, k, v, **options)

    def compute(self):
        found.matrices += 1
        return build(self)

    def is_faster(q, ranges):
        return ranges is not None or attention.is_faster(q, ranges)

    monkeypatch.setattr("ridgeline.recipes.attention.is_faster", is_faster)
    monkeypatch.setattr(attention, "attention", attend)
    monkeypatch.setattr(masks._Matrix, "compute", compute)
    return found
