"""Whether our loop serves a call, and what its steps then start from."""

from typing import Any

import numpy as np
import torch

from ..blocks.gpus import obstacle_on
from ..integrations import generation as theirs
from ..recording.graph import is_plain
from .loop import Call
from .tracing import CacheStandIn, Refusal, Request


def _check(call: Call) -> None:
    model, prompt, _, criteria, config, _, inputs = call
    if obstacle := theirs.obstacle_in_options(config, criteria) or theirs.obstacle_in_model(model):
        raise Refusal(obstacle)
    if theirs.length_limit(criteria) - prompt.shape[1] < 2:
        raise Refusal("one new token takes no step")
    if not len(prompt) or prompt.device != model.device or not (prompt.is_cuda or prompt.is_cpu):
        raise Refusal("the prompt is empty, or is not with the model on a CUDA GPU or a CPU")
    if prompt.is_cuda and (obstacle := obstacle_on(prompt.device)):
        raise Refusal(obstacle)
    # Steps past the end would look it up, where stock may take none.
    if not theirs.is_token(model, theirs.pad_of(criteria, config, len(prompt)) or 0):
        raise Refusal("the pad token is not in the vocabulary")
    if prompt.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Refusal("a graph is being captured")
    if getattr(inputs.get("position_ids"), "ndim", 0) != 2:
        raise Refusal("the model does not take one position for each token")
    if inputs["position_ids"].is_floating_point():
        raise Refusal("the positions are not integers")


def _real_tokens(call: Call, cache: Any) -> tuple[Any, bool]:
    """Each row's number after the prompt, and whether any has padding before those."""
    embeds = call.inputs.get("inputs_embeds")
    mask = theirs.mask_of(call.inputs, call.config, len(call.prompt))
    given, past = (call.prompt if embeds is None else embeds).shape[1], cache.get_seq_length()
    if mask is None and not past:
        return np.full(len(call.prompt), given), False
    is_whole = mask is not None and mask.ndim == 2 and len(mask) == len(call.prompt)
    if not is_whole or not (
        mask.shape[1] == given > past or (mask.shape[1] == past + given and embeds is None)
    ):
        raise Refusal("the attention mask does not span the cache and the prompt")
    is_real = mask.bool().cpu().numpy()
    if (is_real[:, :-1] > is_real[:, 1:]).any() or not is_real[:, -1].all():
        raise Refusal("the padding is not all on the left")
    return is_real.sum(1), not is_real.all()


def _is_equal(found: Any, expected: torch.Tensor) -> bool:
    return getattr(found, "device", None) == expected.device and torch.equal(found, expected)


def _options(call: Call, cache: Any) -> dict[str, Any]:
    """The arguments of a step's forward. A model's own code for them sees the longest text."""
    model, prompt, _, criteria, *_, inputs = call
    longest = prompt.new_ones(1, 1).expand(len(prompt), theirs.length_limit(criteria) - 1)
    given = inputs | {theirs.cache_name(): cache}
    try:
        found = model.prepare_inputs_for_generation(longest, next_sequence_length=1, **given)
    except Refusal:
        raise
    except Exception as error:  # the code is not ours, and may raise anything
        raise Refusal(f"the model prepares its inputs in a way of its own ({error})") from None
    passed = theirs.cache_name(), "attention_mask"
    is_passed = all(found.get(name) is given.get(name) for name in passed)
    lasts = {"input_ids": longest[:, -1:], "position_ids": inputs["position_ids"][:, -1:]}
    if not is_passed or not all(_is_equal(found.get(name), x) for name, x in lasts.items()):
        raise Refusal("the model prepares its inputs in a way of its own")
    if theirs.mask_of(inputs, call.config, 0) is not None:
        found["attention_mask"] = None  # with none, a model may look at its tokens or their number
    changing = *passed, *lasts
    for name, value in found.items():
        if name not in (*changing, *theirs.IDLE_INPUTS) and not is_plain(value):
            raise Refusal(f"each step takes `{name}`")
    return {name: None if name in changing else x for name, x in found.items()}


def request_of(call: Call) -> Request:
    """Raises a `Refusal` if the stock loop has to run."""
    _check(call)
    cache = call.inputs.get(theirs.cache_name())
    was_static = theirs.is_only_for_speed(cache, call.config)
    cache = theirs.empty_cache(call.model) if was_static else cache
    if obstacle := theirs.obstacle_in_cache(cache):
        raise Refusal(obstacle)
    earlier, is_padded = _real_tokens(call, cache)
    positions = np.broadcast_to(call.inputs["position_ids"][:, -1].cpu().numpy() + 1, len(earlier))
    counts = torch.from_numpy(np.concatenate([positions, earlier, [0]]).astype(np.int64))
    steps = theirs.length_limit(call.criteria) - call.prompt.shape[1] - 1
    options = _options(call, CacheStandIn(cache))
    return Request(call.prompt.device, counts, steps, is_padded, options, cache, was_static)
