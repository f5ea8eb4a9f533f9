"""In training, a language model's decoder runs on the tokens that are no padding, as one row."""

import inspect
import operator
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.host import mirrored, on_host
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


@dataclass
class _Proof:
    key: Any  # the kind of call, and the model's members
    checks: list[Any]
    obstacle: str | None
    is_retried: bool = False  # in spite of the obstacle


_PROOFS: weakref.WeakKeyDictionary[nn.Module, _Proof] = weakref.WeakKeyDictionary()
_OBSTACLES: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()


def obstacle_in(model: nn.Module) -> str | None:
    """Why this decoder computed the last padding that it was asked to skip."""
    return _OBSTACLES.get(model)


# Running


@leaving_no_cycles
def _walked(model: nn.Module, given: dict[str, Any], name: str, positions: Tensor) -> Any:
    arguments = {key: sealed() if isinstance(x, Tensor) else x for key, x in given.items()}
    arguments |= {name: given[name].new_zeros(*BATCH, *given[name].shape[2:]), "use_cache": False}
    walk = Walk(arguments["attention_mask"])
    try:
        if given["position_ids"] is None:
            walk.check_counting(model, arguments)
        # Rotary tables may keep state that follows the highest position.
        # An adapter's dropout draws, and a checkpoint's replay would not draw again.
        with torch.no_grad(), torch.random.fork_rng([positions.device] * positions.is_cuda):
            walk.call(model, (), arguments | {"position_ids": positions.max().repeat(BATCH)})
    except Exception as error:  # the code is not ours, and may raise anything
        return walk.checks, str(error) if type(error) is Mixes else f"it raised {error!r}"
    return walk.checks, None


def _proof(model: nn.Module, given: dict[str, Any], name: str, positions: Tensor) -> _Proof:
    members, proof = [*model.modules()], _PROOFS.get(model)
    # A container is never called, and one of parameters has a `__call__` that says so.
    layers = (x for x in members if forward_of(x) is not nn.Module.forward)
    if (watched := next(filter(decoders.is_watched_closely, layers), None)) is not None:
        proof = _Proof(None, [], f"{type(watched).__name__} has hooks or another forward")
    else:
        call = [(key, x if type(x) in (bool, str) else type(x)) for key, x in given.items()]
        is_lowered = torch.is_autocast_enabled(positions.device.type)
        key = call, is_lowered, [(weakref.ref(x), forward_of(x)) for x in members]
        is_same = proof and proof.key == key
        if not (proof and is_same and all(f(x(), (), {}, True) is None for x, f in proof.checks)):
            proof = _Proof(key, *_walked(model, given, name, positions))
    _PROOFS[model] = proof
    return proof


def _packed_call(model: nn.Module, given: dict[str, Any], name: str, packing: Packing) -> Any:
    x, positions = given[name], given["position_ids"]
    positions = torch.arange(x.shape[1], device=x.device) if positions is None else positions
    if (proof := _proof(model, given, name, positions)).obstacle and not proof.is_retried:
        return None
    packing.upload()
    packed = {
        name: packing.pack(x),
        "position_ids": packing.pack_positions(positions),
        "attention_mask": packing.mask(given["attention_mask"].dtype),
    }
    try:
        output = model(**given | packed)
    except NeedsTheBatch:
        output = None
    if not (packing.is_masked and isinstance(output, dict) and [*output] == ["last_hidden_state"]):
        proof.obstacle = "an attention layer runs its own function, which needs the whole mask"
        # A checkpoint around the model has counted what this try saved, and has to see it again.
        proof.is_retried = bool(torch._C._autograd._top_saved_tensors_default_hooks(False))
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


def run_unpadded(
    model: nn.Module, given: dict[str, Any], labels: Any, ignored: Any, *moves: Any
) -> Any:
    """`moves` take the labels, and the last hidden state, to the places where the loss has them."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    mask, positions = given["attention_mask"], given["position_ids"]
    names = [name for name in _INPUTS if given.get(name) is not None]
    if len(names) != 1 or not all(map(is_ordinary, (x := given[names[0]], mask, labels))):
        return None
    if not (mask.shape == labels.shape == x.shape[:2] and mask.ndim == 2) or x.is_meta:
        return None
    if positions is not None and not (
        is_ordinary(positions) and positions.shape in (mask.shape, (1, mask.shape[1]))
    ):
        return None
    has_cache = any(given.get(name) is not None for name in CACHES)
    if mask.numel() < 2 * STEP or has_cache or type(ignored) is not int or is_capturing(x.device):
        return None
    if any(isinstance(y, Tensor) for y in torch.utils._pytree.tree_leaves(moves)):
        return None
    # DataParallel makes its replicas anew for each call, so no proof would last.
    if not decoders.has_known_masks(model) or getattr(model, "_is_replica", False):
        return None
    if not decoders.returns_only_the_last_state(model, given):
        _OBSTACLES[model] = "a cache or the layers' own outputs are returned; pass use_cache=False"
        return None

    real, counts = on_host({}, mask, labels)
    is_real, wanted = real.bool().numpy(), _wanted(counts, ignored, *moves)
    wanted[:, :-1] |= is_real[:, 1:]  # a second loss is often masked by `attention_mask[:, 1:]`
    packing = Packing(is_real, wanted, x.device)
    output = _packed_call(model, given, names[0], packing) if packing.pays else None
    _OBSTACLES[model] = _PROOFS[model].obstacle if packing.pays else None
    if output is None:
        output = model(**given | {"attention_mask": mirrored(real, mask.device)})
    return (output,)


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
    return given if given.get("attention_mask") and "position_ids" in given else None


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
