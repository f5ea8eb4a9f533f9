"""Stand-ins for the layers of transformers. Their members note what they are called with."""

import copy
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import layers
from ..trials import (
    NARROW,
    TOKENS,
    UNIT,
    Draw,
    Forward,
    Trial,
    activation_twin,
    projection,
    sizes_to_try,
    stand_in,
    vector,
)
from .attention import Attention
from .block import DecoderLayer
from .head import Head
from .parameters import NEW_CACHE, OLD_CACHE, parameters_of

_CLASSES = 256


class Mixer(nn.Module):
    """Stands for a member that is only called. It commutes with nothing that surrounds it."""

    def __init__(self, draw: Draw, width: int) -> None:
        super().__init__()
        self.weight = vector(draw, width)

    def forward(self, x: Tensor) -> Tensor:
        return x.roll(1, -1) * self.weight


def joined_trials(module: Any, base: Any, _: Forward, draw: Draw) -> Iterator[Trial]:
    for width, x in sizes_to_try(module.config.intermediate_size, draw):
        twin = stand_in(
            module,
            base,
            gate_up_proj=projection(draw, NARROW, 2 * width),
            down_proj=projection(draw, width, NARROW),
            activation_fn=activation_twin(module.activation_fn),
        )
        yield Trial(twin, input=x)


def gpt2_trials(module: Any, base: Any, _: Forward, draw: Draw) -> Iterator[Trial]:
    for width, x in sizes_to_try(4 * NARROW, draw):
        linear = projection(draw, NARROW, width, bias=True)
        parts = {"weight": nn.Parameter(linear.weight.T.contiguous()), "bias": linear.bias}
        twin = stand_in(
            module,
            base,
            c_fc=stand_in(linear, sys.modules[base.__module__].Conv1D, nf=width, **parts),
            act=activation_twin(module.act),
            c_proj=projection(draw, width, NARROW),
            dropout=Mixer(draw, NARROW),
        )
        yield Trial(twin, input=x)


def intermediate_trials(module: Any, base: Any, _: Forward, draw: Draw) -> Iterator[Trial]:
    for width, x in sizes_to_try(4 * NARROW, draw):
        dense, activation = projection(draw, NARROW, width, bias=True), module.intermediate_act_fn
        twin = stand_in(module, base, dense=dense, intermediate_act_fn=activation_twin(activation))
        yield Trial(twin, input=x)


def output_trials(module: Any, base: Any, _: Forward, draw: Draw) -> Iterator[Trial]:
    width = module.LayerNorm.weight.shape[-1]
    norm = nn.LayerNorm(width, device="meta")
    norm.weight, norm.bias = vector(draw, width), vector(draw, width)
    dense, dropout = projection(draw, NARROW, width), Mixer(draw, width)
    yield Trial(
        stand_in(module, base, dense=dense, dropout=dropout, LayerNorm=norm),
        swaps={"LayerNorm": layers.torch_layer_norm},
        input=draw((*TOKENS, NARROW), UNIT),
        residual=draw((*TOKENS, width), UNIT),
    )


class _Cache:
    def update(self, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
        self.seen = {"cached key": key, "cached value": value, "cache arguments": (rest, named)}
        named.get("kwargs", {})["from_the_cache"] = "argument"  # as a paged cache does
        return key.flip(2), value.roll(1, 2)


def _run_attention(cached: bool, forward: Forward, layer: Any, input: Tensor) -> dict[str, Any]:
    seen: dict[str, Any] = {}

    def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
        seen.update(query=query, key=key, value=value, arguments=(rest, named))
        return query.transpose(1, 2), "the weights"

    given = {
        "hidden_states": input,
        "position_embeddings": (layer.cos, layer.sin),
        "attention_mask": "the mask",
        **dict.fromkeys((OLD_CACHE, NEW_CACHE), cache := _Cache() if cached else None),
    }
    args = [given[name] for name, _ in parameters_of(type(layer))]
    # The forward finds its attention function by a name, which is listed for this call alone.
    functions = sys.modules[type(layer).__module__].ALL_ATTENTION_FUNCTIONS
    layer.config._attn_implementation_internal = name = f"ridgeline probe {id(seen)}"
    functions[name] = attend
    try:
        output, weights = forward(layer, *args, position_ids="the positions", another="argument")
    finally:
        del functions[name]
    return {"output": output, "weights": weights, **seen, **(cache.seen if cache else {})}


def attention_trials(module: Any, base: Any, spec: Attention, draw: Draw) -> Iterator[Trial]:
    config, width = copy.copy(module.config), module.head_dim
    queries, keys = config.num_attention_heads * width, config.num_key_value_heads * width
    share = config.rope_parameters.get("partial_rotary_factor", 1) if spec.has_partial_tables else 1
    for cached in (False, True):
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        sizes = {"qkv_proj": sum(sizes.values())} if spec.is_joined else sizes
        parts: dict[str, Any] = {name: projection(draw, NARROW, n) for name, n in sizes.items()}
        parts["o_proj"] = projection(draw, queries, NARROW)
        for name, whole in (("q_norm", queries), ("k_norm", keys)) if spec.norms else ():
            parts[name] = _Norm(draw, whole if spec.norms == "tokens" else width)
        twin = stand_in(module, base, config=config, attention_dropout=0.25, **parts)
        for name in ("cos", "sin"):
            twin.register_buffer(name, draw((*TOKENS, int(width * share)), UNIT))
        x = draw((*TOKENS, NARROW), (0.1, 10))
        swaps = {name: layers.llama_rms_norm for name in parts if name.endswith("_norm")}
        yield Trial(twin.train(not cached), partial(_run_attention, cached), swaps, input=x)


class _Attending(Mixer):
    def forward(self, hidden_states: Tensor, **named: Any) -> Any:  # type: ignore[override]
        self.seen = named
        return super().forward(hidden_states), None


class _Norm(Mixer):
    variance_epsilon = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        scale = (wide.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
        return (wide * scale).to(x.dtype) * self.weight


def _run_block(named: dict[str, Any], forward: Forward, layer: Any, input: Tensor) -> Any:
    return {"output": forward(layer, input, **named), "attention's arguments": layer.self_attn.seen}


def _doubled(function: Forward, *args: Any) -> Any:
    """Stands for a checkpoint, and shows in the output."""
    return 2 * function(*args)


def block_trials(module: Any, base: Any, spec: DecoderLayer, draw: Draw) -> Iterator[Trial]:
    width = next(getattr(module, spec.before_mlp).parameters(), torch.empty(NARROW)).shape[-1]
    everything = {name: f"the {name}" for name, _ in (*spec.parameters[1:], ("other", None))}
    caching = ("use_cache", OLD_CACHE, NEW_CACHE)  # a checkpoint would log that it drops them
    uncached = {name: value for name, value in everything.items() if name not in caching}
    for named, checkpoints in (everything, False), (uncached, True), ({}, True):
        norms = ("input_layernorm", spec.before_mlp)
        called = (spec.after_attention, "mlp", spec.after_mlp)
        parts: dict[str, Any] = {name: Mixer(draw, width) for name in called if name}
        parts |= {"self_attn": _Attending(draw, width), **{n: _Norm(draw, width) for n in norms}}
        parts |= {"gradient_checkpointing": checkpoints, "_gradient_checkpointing_func": _doubled}
        yield Trial(
            stand_in(module, base, **parts).train(bool(named)),
            partial(_run_block, named),
            dict.fromkeys(norms, layers.llama_rms_norm),
            input=draw((*TOKENS, width), (0.1, 10)),
        )


class _BodyOutput(tuple[Tensor]):
    """As a model's body returns it."""

    def __getattr__(self, name: str) -> Any:
        return self[0] if name == "last_hidden_state" else f"the {name}"


class _Body(nn.Module):
    def forward(self, input_ids: Any = None, *, inputs_embeds: Tensor, **named: Any) -> _BodyOutput:
        self.seen = {"input_ids": input_ids, **named}
        return _BodyOutput((inputs_embeds,))


def _run_head(spec: Head, calls: Any, forward: Forward, layer: Any, input: Tensor) -> Any:
    seen, losses = {}, []
    for index, named in enumerate(calls):
        output = forward(layer, "the tokens", inputs_embeds=input, other="argument", **named)
        losses.append(output.loss)
        passed = getattr(layer, spec.body).seen
        seen[f"call {index}"] = (
            type(output).__name__,
            {name: value for name, value in output.items() if not torch.is_tensor(value)},
            {name: value for name, value in passed.items() if not torch.is_tensor(value)},
        )
    # One number's error says little, so a loss only has to be right to the weights' precision.
    loss = torch.stack(losses)
    return {"loss": loss.to(input.dtype), "loss dtype": loss.dtype, "logits": output.logits, **seen}


def _calls_with_labels(spec: Head, device: torch.device) -> list[dict[str, Any]]:
    labels = (torch.arange(TOKENS[0] * TOKENS[1], device=device) * 37 % _CLASSES).view(TOKENS)
    masked = labels.where(labels % 3 > 0, -100)
    settings = {name: f"the {name}" for name, _ in spec.parameters[1:] if name != "inputs_embeds"}
    settings.pop("logits_to_keep", None)
    calls: list[dict[str, Any]] = [{**settings, "labels": masked}]
    if spec.is_causal:
        calls += [
            {"labels": masked, "num_items_in_batch": labels.new_full((), 25)},
            {"labels": masked, "shift_labels": labels, "ignore_index": 37},
            {"labels": labels[:, -8:], "logits_to_keep": 8},
        ]
    return calls


def head_trials(module: Any, base: Any, spec: Head, draw: Draw) -> Iterator[Trial]:
    config = copy.copy(module.config)
    config.vocab_size, config.return_dict = _CLASSES, True
    holders = [
        module.get_submodule(".".join(spec.projection[:n])) for n in range(len(spec.projection))
    ]
    has_bias = getattr(getattr(holders[-1], spec.projection[-1]), "bias", None) is not None
    parts: dict[str, Any] = {spec.projection[-1]: projection(draw, NARROW, _CLASSES, has_bias)}
    if spec.transform:
        parts[spec.transform] = Mixer(draw, NARROW)
    for name, holder in reversed(list(zip(spec.projection, holders[1:], strict=False))):
        parts = {name: stand_in(holder, type(holder), **parts)}
    twin = stand_in(
        module, base, config=config, vocab_size=_CLASSES, **parts, **{spec.body: _Body()}
    )
    x = draw((*TOKENS, NARROW), (2, 4))  # large enough for a soft cap to show
    calls = _calls_with_labels(spec, x.device)
    yield Trial(twin.train(), partial(_run_head, spec, calls), input=x)
