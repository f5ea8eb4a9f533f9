"""In training, a language model's decoder runs on the tokens that are no padding, as one row.

Such rows come in few lengths. So small batches whose shapes keep changing are laid out likewise,
with all their tokens, and then share their traces.
"""

import inspect
import operator
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..blocks.host import is_small, mirrored, on_host
from ..blocks.lazy import is_capturing
from ..blocks.padding import STEP, NeedsTheBatch, Packing
from ..integrations import decoders
from ..recording.branches import unguarded
from ..recording.garbage import leaving_no_cycles
from ..recording.graph import Node, Role, Starred, nodes_in
from ..recording.rewriting import Replacement
from ..recording.steps import forward_of
from .fusion import PADDING, Fusion, is_ordinary
from .loss import run_linear_loss
from .masks import CACHES
from .patterns import Reader, operation
from .tokenwise import BATCH, Mixes, Walk, sealed

_INPUTS = ("input_ids", "inputs_embeds")
_MOVES: dict[Any, Any] = {"pad": nn.functional.pad, "getitem": operator.getitem}
_LABEL_STEPS = (*_MOVES, "contiguous", "view", "flatten", "to")
_RETURNS_MORE = "a cache or the layers' own outputs are returned; pass use_cache=False"
_PLAIN_SHAPES = 3  # so that a run with a few lengths of its own pays for no packing


@dataclass
class _Proof:
    key: Any  # the kind of call, and the model's members
    checks: list[Any]
    obstacle: str | None
    is_by_batch: bool = False  # a batch met the obstacle, and another may not


_PROOFS: weakref.WeakKeyDictionary[nn.Module, _Proof] = weakref.WeakKeyDictionary()
_OBSTACLES: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
_FIRST_SHAPES: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()


def obstacle_in(model: nn.Module) -> str | None:
    """Why this decoder computed the last padding that it was asked to skip."""
    return _OBSTACLES.get(model)


# Running


@leaving_no_cycles
def _walked(model: nn.Module, given: dict[str, Any], name: str, positions: Tensor) -> Any:
    arguments = {key: sealed() if isinstance(x, Tensor) else x for key, x in given.items()}
    arguments |= {name: given[name].new_zeros(*BATCH, *given[name].shape[2:]), "use_cache": False}
    arguments["attention_mask"] = sealed()  # also if there is none: the row will have one
    walk = Walk(arguments["attention_mask"])
    try:
        if given["attention_mask"] is None:
            walk.check_takes_a_mask(model, (), arguments)
        if given["position_ids"] is None:
            walk.check_counting(model, arguments)
        # Rotary tables may keep state that follows the highest position.
        # An adapter's dropout draws, and a checkpoint's replay would not draw again.
        with torch.no_grad(), torch.random.fork_rng([positions.device] * positions.is_cuda):
            walk.call(model, (), arguments | {"position_ids": positions.max().repeat(BATCH)})
    except Exception as error:  # the code is not ours, and may raise anything
        return walk.checks, str(error) if type(error) is Mixes else f"it raised {error!r}"
    return walk.checks, None


def _members(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` is slower, since it makes their names."""
    found, seen = [model], {id(model), id(None)}
    for owner in found:
        for member in owner._modules.values():
            if id(member) not in seen:
                seen.add(id(member))
                found.append(member)  # type: ignore[arg-type]
    return found


def _proof(model: nn.Module, given: dict[str, Any], name: str, positions: Tensor) -> _Proof:
    members, proof = _members(model), _PROOFS.get(model)
    # A container is never called, and one of parameters has a `__call__` that says so.
    forwards = [*map(forward_of, members)]
    layers = (x for x, own in zip(members, forwards, strict=True) if own is not nn.Module.forward)
    if (watched := next(filter(decoders.is_watched_closely, layers), None)) is not None:
        proof = _Proof(None, [], f"{type(watched).__name__} has hooks or another forward")
    else:
        call = [(key, x if type(x) in (bool, str) else type(x)) for key, x in given.items()]
        is_lowered = torch.is_autocast_enabled(positions.device.type)
        key = call, is_lowered, [*map(weakref.ref, members)], forwards
        is_same = proof and proof.key == key
        if not (proof and is_same and all(f(x(), (), {}, True) is None for x, f in proof.checks)):
            proof = _Proof(key, *_walked(model, given, name, positions))
    _PROOFS[model] = proof
    return proof


def _may_be_in_a_checkpoint() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


def _packed_call(model: nn.Module, given: dict[str, Any], name: str, packing: Packing) -> Any:
    x, positions = given[name], given["position_ids"]
    positions = torch.arange(x.shape[1], device=x.device) if positions is None else positions
    proof = _proof(model, given, name, positions)
    # A checkpoint around the model has to see the same try again, whatever other batches met.
    if proof.obstacle and not (proof.is_by_batch and _may_be_in_a_checkpoint()):
        return None
    packing.upload()
    packed = {
        name: packing.pack(x),
        "position_ids": packing.pack_positions(positions),
        "attention_mask": packing.mask(getattr(given["attention_mask"], "dtype", torch.bool)),
    }
    try:
        output = model(**given | packed)
    except NeedsTheBatch:
        output = None
    if not (packing.is_masked and isinstance(output, dict) and [*output] == ["last_hidden_state"]):
        proof.obstacle = "an attention layer runs its own function, which needs the whole mask"
        proof.is_by_batch = True
        return None
    proof.obstacle = None
    return type(output)(last_hidden_state=packing.unpack(output["last_hidden_state"]))


def _moved(x: Tensor, moves: Any) -> Tensor:
    for name, args, kwargs in moves:
        x = _MOVES[name](x, *args, **kwargs)
    return x


def _wanted(labels: Tensor, ignored: int, of_labels: Any, of_tokens: Any) -> Any:
    """The tokens that have a label or predict one, and any others that the loss reads."""
    wanted = labels.numpy() != ignored
    wanted[:, :-1] |= wanted[:, 1:]
    numbers = torch.arange(labels.numel(), device="cpu").view(*labels.shape, 1)
    tokens, targets = _moved(numbers, of_tokens).numpy(), _moved(labels.long(), of_labels).numpy()
    if tokens.size == targets.size:
        wanted.flat[tokens.ravel()[targets.ravel() != ignored]] = True
    return wanted | (tokens.size != targets.size)


def _is_another_small_shape(model: Any, x: Tensor) -> bool:
    if _may_be_in_a_checkpoint():  # whose second run could find another proof than its first
        return False
    width = getattr(model.config, "hidden_size", None)
    if type(width) is not int or not is_small(x.device, x.shape[0] * x.shape[1] * width):
        return False
    if len(first := _FIRST_SHAPES.setdefault(model, set())) < _PLAIN_SHAPES:
        first.add(x.shape)
    # Rounding would depend on the earlier batches, and so differ after a resume.
    return x.shape not in first and not torch.are_deterministic_algorithms_enabled()


def _input_of(model: nn.Module, given: dict[str, Any], labels: Any) -> str | None:
    """Its name, if the call can be made on one row."""
    mask, positions = given["attention_mask"], given["position_ids"]
    names = [name for name in _INPUTS if given.get(name) is not None]
    if len(names) != 1 or not (is_ordinary(x := given[names[0]]) and is_ordinary(labels)):
        return None
    shape = x.shape[:2]
    if labels.shape != shape or len(shape) != 2 or 0 in shape or x.is_meta:
        return None
    if mask is not None and not (is_ordinary(mask) and mask.shape == shape):
        return None
    # With no mask, positions may mark where sequences start.
    shapes = () if mask is None else (shape, (1, shape[1]))
    if positions is not None and not (is_ordinary(positions) and positions.shape in shapes):
        return None
    has_cache = any(given.get(name) is not None for name in CACHES)
    # DataParallel makes its replicas anew for each call, so no proof would last.
    is_known = decoders.has_known_masks(model) and not getattr(model, "_is_replica", False)
    return names[0] if is_known and not (has_cache or is_capturing(x.device)) else None


def run_unpadded(
    model: nn.Module, given: dict[str, Any], labels: Any, ignored: Any, *moves: Any
) -> Any:
    """`moves` take the labels, and the last hidden state, to the places where the loss has them."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or type(ignored) is not int:
        return None
    if not (name := _input_of(model, given, labels)):
        return None
    x, mask = given[name], given["attention_mask"]
    may_skip = mask is not None and mask.numel() >= 2 * STEP
    if not ((shares := _is_another_small_shape(model, x)) or may_skip):
        return None
    if any(isinstance(y, Tensor) for y in torch.utils._pytree.tree_leaves(moves)):
        return None
    if not decoders.returns_only_the_last_state(model, given):
        if may_skip:
            _OBSTACLES[model] = _RETURNS_MORE
        return None

    real, counts = on_host({}, mask, labels if may_skip else None)
    every = np.ones(x.shape[:2], bool)
    is_real, skips = every if real is None else real.bool().numpy(), False
    if may_skip:
        wanted = _wanted(counts, ignored, *moves)
        wanted[:, :-1] |= is_real[:, 1:]  # a second loss is often masked by `attention_mask[:, 1:]`
        skips = (packing := Packing(is_real, wanted, x.device)).pays
    if shares and not skips:
        shares = not (packing := Packing(is_real, every, x.device)).has_holes
    output = _packed_call(model, given, name, packing) if skips or shares else None
    if may_skip:
        _OBSTACLES[model] = _PROOFS[model].obstacle if skips else None
    if output is None and real is not None:
        output = model(**given | {"attention_mask": mirrored(real, mask.device)})
    return None if output is None else (output,)


# Recognising


def _decoder_before(reader: Reader, x: Node, loss: Replacement) -> Node | None:
    """The call whose last hidden state is `x`, if only the loss and the logits read that."""
    if not {*loss.nodes}.issuperset(reader.tensor_users(x)):
        return None
    while operation(x) == "getitem" and type(x.args[1]) is tuple:  # `logits_to_keep`
        if reader.tensor_users(x := x.args[0])[1:]:
            return None
    if operation(x) not in ("getattr", "getitem") or x.args[1:] not in (
        ("last_hidden_state",),
        (0,),
    ):
        return None
    call: Node = x.args[0]
    others = [y and unguarded(y) for y in reader.users[call] if y is not x]
    is_alone = all(y and y.target is getattr and y.args[1] != "last_hidden_state" for y in others)
    is_layer = isinstance(getattr(call.target, "value", None), nn.Module)
    return call if is_alone and is_layer else None


def _arguments(call: Node) -> dict[str, Any] | None:
    """By name, if the padding and the positions are among them."""
    first = [*inspect.signature(type(call.target.value).forward).parameters][1:2]
    if call.args and (first != ["input_ids"] or call.args[1:] or type(call.args[0]) is Starred):
        return None
    given = dict(zip(first, call.args, strict=False)) | call.kwargs
    return given if given.keys() >= {"attention_mask", "position_ids"} else None


def _steps_to(x: Node, names: Any) -> tuple[Node, list[tuple[Any, ...]]]:
    """What `x` is made from by operations of these names, and those in their order."""
    if operation(x) not in names:
        return x, []
    source, steps = _steps_to(x.args[0], names)
    return source, [*steps, (operation(x), x.args[1:], x.kwargs)]


def _padding_before(reader: Reader, loss: Fusion) -> Fusion | None:
    x, _, target, _, options, settings, *_ = loss.replacement.operands
    call = _decoder_before(reader, x, loss.replacement)
    if not (call and (arguments := _arguments(call))):
        return None
    labels, steps = _steps_to(target, _LABEL_STEPS)
    of_labels = [step for step in steps if step[0] in _MOVES]
    shaping = [name for name, *_ in steps if name not in ("contiguous", "to")]
    if not {*shaping[: len(of_labels)]} <= {*_MOVES}:  # they would count along other axes
        return None
    of_tokens = [step for step in _steps_to(x, ["getitem"])[1] if type(step[1][0]) is tuple]
    of_tokens += [("getitem", ((slice(None), slice(-1)),), {})] * settings.is_shifted
    given = labels, options["ignore_index"], of_labels, of_tokens
    is_known = all(y.role in (Role.EARLY, Role.STATE) for y in nodes_in(given[2:]))
    if not is_known or any(y.role is not Role.EARLY for y in nodes_in(given[:2])):
        return None
    nodes = reader.graph.nodes
    if any(y.role is Role.IN_PLACE for y in nodes[: nodes.index(loss.replacement.nodes[-1])]):
        return None
    operands = call.target, arguments, *given
    found = Replacement(run_unpadded, operands, (call,), [call], {call})
    return Fusion(PADDING, found, lambda _: iter(()), parts=(loss,))


def paddings(reader: Reader, losses: list[Fusion]) -> list[Fusion]:
    fused = (x for x in losses if x.replacement.function is run_linear_loss)
    return [x for loss in fused if (x := _padding_before(reader, loss))]
