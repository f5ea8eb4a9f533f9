"""A kernelized model under TRL: its loss, its reference model, and its line in the report."""

from itertools import count

from torch import nn

from ..integrations import trl
from ..integrations.linears import FLOAT8
from ..recipes.fusion import LINEAR_LOSS
from ..recording.steps import forward_of
from . import patch
from .access import EXCLUDED
from .functions import modules_and_functions
from .patch import FOREIGN, OUTCOME
from .wrappers import innermost

_MIRRORS = "_ridgeline_mirrors"  # on a reference: the change and the policy that it has followed
_changes = count()
_latest = next(_changes)


def _serves(model: nn.Module) -> bool:
    """Whether its loss is fused, or would be if a trainer had not been there first."""
    swapped, reason = vars(model).get(OUTCOME, (False, ""))
    if swapped:
        return LINEAR_LOSS in reason.partition(",")[0].split(" and ")
    return reason == FOREIGN and trl.has_its_forward(model)


def _prepare(policy: nn.Module, reference: nn.Module | None) -> None:
    """Equal models have to round alike."""
    if reference is not None:
        _mirror(trl.model_in(policy), trl.model_in(reference))


def _mirror(policy: nn.Module, reference: nn.Module) -> None:
    """The reference's layers get what the policy's have."""
    # A stock model may get the id of a kernelized one that has been freed.
    mirrored, now = vars(reference).get(_MIRRORS), (_latest, id(policy), OUTCOME in vars(policy))
    if mirrored == now or policy is reference:
        return
    originals, layers = dict(modules_and_functions(policy)), dict(modules_and_functions(reference))
    is_kernelized = [any(OUTCOME in vars(x) for x in each.values()) for each in (originals, layers)]
    if mirrored is None and is_kernelized != [True, False]:
        return  # nothing to follow, or its owner has chosen for it
    for path, layer in layers.items():
        original = originals.get(path)
        if original is None or innermost(forward_of(original)) is not innermost(forward_of(layer)):
            continue
        found = patch.patch_of(original)
        if found and found.stand_in and not patch.has_foreign_forward(layer):
            patch.install(layer, found.stand_in)
        else:
            patch.remove(layer)
        for name in (OUTCOME, EXCLUDED, FLOAT8):
            vars(layer).pop(name, None)
            vars(layer).update({name: vars(original)[name]} if name in vars(original) else {})
    vars(reference)[_MIRRORS] = now


def _kernels_of(model: nn.Module) -> str:
    states = ((path, vars(layer)) for path, layer in modules_and_functions(model))
    marks = ((path, name, x.get(name)) for path, x in states for name in (OUTCOME, FLOAT8))
    return "".join(f"{path}{name}{mark}" for path, name, mark in marks if mark and mark[0])


def note_change(model: nn.Module) -> None:
    """After `kernelize` or `restore`."""
    global _latest
    _latest = next(_changes)
    for module in model.modules():
        for name in (_MIRRORS, trl.RAN, trl.TRAINS_ENTROPY):
            vars(module).pop(name, None)
    if OUTCOME in vars(inner := trl.model_in(model)) and hasattr(inner, "get_output_embeddings"):
        trl.install(_serves, _prepare, _kernels_of)


def outcome_under_trl(model: nn.Module) -> tuple[bool, str] | None:
    """What the report says in place of `kernelize`'s decision, once a trainer has the model."""
    if not _serves(model):
        return None
    ran = vars(model).get(trl.RAN, {})
    ours, reasons = ([name for name in ran if ran[name] is flag] for flag in (True, False))
    if ours:
        others = "".join(f"; TRL's own code ran where {reason}" for reason in reasons)
        return True, f"{LINEAR_LOSS}, as {' and '.join(ours)} under TRL{others}"
    if reasons:
        return False, f"no {LINEAR_LOSS}: TRL's own code ran, since {' and '.join(reasons)}"
    own = patch.patch_of(model)
    has_run = bool(own and own.stand_in and own.stand_in.has_fused_loss)
    if not has_run and (obstacle := trl.obstacle()):
        return False, f"no {LINEAR_LOSS} so far: {obstacle}"
    if trl.has_its_forward(model) and not has_run:
        return True, f"{LINEAR_LOSS}, as {trl.LOG_PROBS} under TRL, which has not called it yet"
    return None
