"""Compares a fused call with the recorded operations that it replaces, in results and gradients."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..accuracy import check_no_worse, random_rows
from ..errors import AccuracyError
from ..recipes.fusion import LINEAR_LOSS, NARROW, Fusion, Sample, fixed
from ..recipes.probing import at_any_size
from ..recording.graph import Node, Role, ancestors, apply, evaluate, is_plain, map_nodes
from ..system import ahead


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[None]:
    """Undoes whichever modes the caller of `kernelize` is in."""
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        # On autograd's own thread, the backward kernels of all probes would compile one by one.
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device.type, enabled=False),
        device,
        at_any_size(),
    ):
        if device.type == "cuda":
            torch.cuda.current_stream(device).query()  # cuBLAS warns in a thread with no context
        yield


def kind_of(fusion: Fusion) -> Hashable:
    """Equal for the fusions that one probe speaks for."""

    def outline(node: Node) -> Any:
        return node.value if is_plain(node.value) else getattr(node.value, "shape", None)

    function, operands, _, nodes, _ = fusion.probed or fusion.replacement
    return function, repr(map_nodes(operands, outline, expand=False)), *(x.name for x in nodes)


def _label(node: Node) -> str:
    return str(node.args[1]) if node.target is getattr else "input"


def _in_float64(target: Any, args: Any, kwargs: Any) -> Any:
    """The reference skips the code's casts."""
    found = apply(target, args, kwargs)
    is_cast = isinstance(found, Tensor) and found.is_floating_point() and found.itemsize < 8
    return args[0] if is_cast and isinstance(args[0], Tensor) else found


def _run(fusion: Fusion, sample: Sample, is_ours: bool, dtype: Any, dys: list[Any]) -> Any:
    """Each result and gradient, with its name."""
    function, operands, outputs, *_ = fusion.probed or fusion.replacement
    leaves: list[tuple[Node, Tensor]] = []

    def own(node: Node, x: Any) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point():
            x = x.detach().to(dtype).requires_grad_(not isinstance(x, nn.Parameter))
            leaves.extend([(node, x)] * x.requires_grad)
        return x

    # A value may be a record, such as that of a layer with adapters.
    values = {node: tree_map(partial(own, node), x) for node, x in sample.items()}
    run = _in_float64 if dtype is torch.float64 else apply
    results = function(*evaluate(operands, values)) if is_ours else evaluate(outputs, values, run)
    if results is None:
        raise AccuracyError("the fused call does not take the probe's tensors")
    named = [("output", y) for y in results]
    if not dys:
        return named
    # The gradient of the logits would drown that of the loss.
    tracked = results[:1] if fusion.name == LINEAR_LOSS else results
    incoming = [dy.to(y.dtype) for dy, y in zip(dys, tracked, strict=False)]
    found = torch.autograd.grad(tracked, [x for _, x in leaves], incoming, materialize_grads=True)
    return named + [
        (f"{_label(node)} gradient", x.flatten() if node.role is Role.STATE else x)
        for (node, _), x in zip(leaves, found, strict=True)
    ]


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """One number's error says little, so a loss only has to be right to the weights' precision."""
    return x.detach().flatten(min(2, x.ndim - 1)) if x.ndim else x.detach().to(dtype).expand(NARROW)


def _samples(fusion: Fusion, dtype: torch.dtype, device: torch.device, is_ours: bool) -> Any:
    """Each with gradients for its results, whose shapes come from a forward of that side."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(shape: tuple[int, ...], scales: tuple[float, float] = (1, 1)) -> Tensor:
        return random_rows(shape, dtype, device, generator, scales)

    _, operands, outputs, nodes, _ = fusion.probed or fusion.replacement
    for sample in fusion.samples(draw):
        # Of any other tensor, the operations read only the dtype.
        others = ancestors((operands, outputs), sample.__contains__) - {*nodes}
        unknown = (x for x in others if x.target and x.role is not Role.STATE)
        sample |= {x: fixed(draw((1,))) for x in unknown if x.kind is not tuple}
        with torch.no_grad():
            dys = [draw(y.shape) for _, y in _run(fusion, sample, is_ours, dtype, [])]
        yield sample, dys


def _compare(fusion: Fusion, dtype: torch.dtype, device: torch.device, compares: bool) -> None:
    for sample, dys in _samples(fusion, dtype, device, not compares):
        sides = [(True, dtype), (False, dtype), (False, torch.float64)] * compares
        found = [_run(fusion, sample, *side, dys) for side in sides]
        for (name, ours), (_, theirs), (_, exact) in zip(*found, strict=True):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                raise AccuracyError(f"{name}: expected {theirs.dtype} {list(theirs.shape)}")
            check_no_worse(
                _rows(ours, dtype), _rows(theirs, dtype), _rows(exact, exact.dtype), name
            )


def _rehearse(fusion: Fusion, dtype: torch.dtype, device: torch.device) -> None:
    from .rehearsal import rehearsing  # this reads private names at once

    with rehearsing():
        for sample, dys in _samples(fusion, dtype, device, False):
            _run(fusion, sample, True, dtype, dys)


class _Missed(Exception):
    pass


def _stop() -> NoReturn:
    raise _Missed


def probe(fusion: Fusion, dtype: torch.dtype, device: torch.device, compares: bool) -> None:
    """Raises if the fused call differs, or only if its kernels are missing.

    Its tensors are its own, and so is its random generator. So at the first kernel that has to be
    compiled it can stop, start the builds of all of them, and begin again.
    """
    with plain_autograd(device):
        with suppress(_Missed), ahead.on_miss(_stop):
            return _compare(fusion, dtype, device, compares)
        _rehearse(fusion, dtype, device)
        return _compare(fusion, dtype, device, compares)
