"""Puts our ops under TRL's trainers, which read a model's head themselves. It never imports TRL.

TRL has no hook for this, so two of its private names are bound anew. Each stand-in looks at the
model whose code calls it, and hands the call to the original unless that model is kernelized and
every argument is known. What a trainer makes of the per-token results stays TRL's.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arrays.library import autocast_dtype
from ..blocks import KERNEL_DTYPES
from ..blocks.gpus import obstacle_on
from ..ops.linear_loss import divergence, log_probs
from ..ops.linear_loss.heads import scaling
from ..ops.linear_loss.log_probs_forward import STATISTICS
from ..system.modules import imported
from .imports import when_imported

VERSIONS = ("1.20", "1.21")
LOG_PROBS, DIVERGENCE = "linear_log_probs", "linear_divergence"
# A model keeps what its calls have run: one of those two names, or why TRL's own code did.
RAN = "_ridgeline_trl_calls"
TRAINS_ENTROPY = "_ridgeline_trains_entropy"

_UTILS, _DISTILLATION = "trl.trainer.utils", "trl.trainer.distillation_trainer"
_BASE = "trl.trainer.base_trainer"
_WEIGHTS = "_precompute_model_hash"  # a trainer's; it names the files of precomputed results
_PRECOMPUTED_BY = "_ridgeline_precomputed_by"
_RESULTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # after the log-probabilities
_STARTS = ("train", "evaluate")
_MOST_FRAMES = 9


class _Declined(Exception):
    """Its text is why."""


def model_in(wrapped: nn.Module) -> nn.Module:
    """Past PEFT, DDP and the like."""
    kind = getattr(imported("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((module for module in wrapped.modules() if isinstance(module, kind)), wrapped)


def has_its_forward(model: nn.Module) -> bool:
    """Whether a trainer has replaced the model's forward. Accelerate may have wrapped that."""
    function = vars(model).get("forward")
    while function := getattr(function, "__func__", function):
        if getattr(function, "__globals__", {}).get("__name__") == _UTILS:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


# What runs in TRL's place. The arguments have TRL's names.


def _head(x: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> tuple[Any, ...]:
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        if hasattr(tensor, "ds_id"):
            raise _Declined("ZeRO-3 has partitioned the head")
        if type(tensor) not in (Tensor, nn.Parameter):
            raise _Declined(f"it was given a {type(tensor).__name__}")
        if tensor.dtype not in KERNEL_DTYPES or not (tensor.is_cuda or tensor.is_cpu):
            raise _Declined(f"there is no kernel for {tensor.dtype} on {tensor.device.type}")
    if x.is_cuda and (obstacle := obstacle_on(x.device)):
        raise _Declined(obstacle)
    if classes is not None and classes < len(weight):
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    is_taken = autocast_dtype(x) or weight.dtype == torch.float32
    return x, weight if is_taken else weight.to(x.dtype), bias


def _scaling(temperature: Any, softcap: Any, factor: Any) -> tuple[float, Any]:
    numbers = temperature, 1 if softcap is None else softcap, factor
    if not all(isinstance(x, int | float) and x > 0 for x in numbers):
        raise _Declined("a temperature, soft cap or scale is no positive number")
    return scaling(temperature, softcap, factor)


def _note_entropy(state: dict[str, Any], gradient: Tensor | None) -> None:
    state[TRAINS_ENTROPY] = gradient is not None


def _log_probs(
    model: nn.Module,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    if support_ids is not None or score_ids is not None:
        raise _Declined("the call has support_ids or score_ids")
    if unknown := {*outputs} - {"log_probs", *_RESULTS}:
        raise _Declined(f"the call asks for {min(unknown)}")
    head, state = _head(hidden, weight, bias, vocab_size), vars(model)
    names = tuple(name for name in STATISTICS if name in outputs)
    options = _scaling(temperature, final_logit_softcapping, logit_scale), -100, names
    first, *rest = log_probs.with_statistics(
        head, targets, *options, state.get(TRAINS_ENTROPY, False)
    )
    found = {
        name: x if name == "entropy" else x.detach() for name, x in zip(names, rest, strict=True)
    }
    if "entropy" in found and found["entropy"].requires_grad:
        # Most trainers only log it. After one step with an entropy bonus, the forward knows.
        found["entropy"].register_hook(partial(_note_entropy, state))
    if "is_top1" in found:
        found["is_top1"] = found["is_top1"] == 1
    return first, *map(found.get, _RESULTS), None


def _divergence(
    model: nn.Module,
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Any,
    student_lm_head_bias: Tensor | None,
    teacher_lm_head_bias: Tensor | None,
    student_logit_scale: float,
    teacher_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_final_logit_softcapping: float | None,
    temperature: float,
    vocab_size: int | None = None,
) -> tuple[Tensor, ...]:
    """It stands for the sum and not for each token's term, so that the forward takes gradients."""
    heads = (
        *_head(student_hidden_states, student_lm_head_weight, student_lm_head_bias, vocab_size),
        *_head(teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias, vocab_size),
    )
    scalings = (
        *_scaling(temperature, student_final_logit_softcapping, student_logit_scale),
        *_scaling(temperature, teacher_final_logit_softcapping, teacher_logit_scale),
    )
    if len(heads[1]) != len(heads[4]):
        raise _Declined("the two heads have different numbers of classes")
    mask = completion_mask.reshape(student_hidden_states.shape[:-1]) != 0
    total, entropies = divergence.with_entropy(heads, scalings, beta, mask, "sum")
    count = mask.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    divisor = divisor.to(total.device) if isinstance(divisor, Tensor) else divisor
    return total / divisor, entropies.detach().sum(), count


# Standing in


def _calling_model(home: str, name: str) -> nn.Module | None:
    """TRL passes only tensors, so the model is found among the variables of its code."""
    frame: Any = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if frame and frame.f_globals.get("__name__") == home:
            model = frame.f_locals.get(name)
            return model_in(model) if isinstance(model, nn.Module) else None
        frame = frame and frame.f_back
    return None


class _Seam(NamedTuple):
    home: str  # the module that binds TRL's function, and calls it
    attribute: str
    model: str  # the caller's variable
    ours: Callable[..., Any]
    op: str


_SEAMS = (
    _Seam(_UTILS, "_ChunkedLogProbFunction", "self", _log_probs, LOG_PROBS),
    _Seam(_DISTILLATION, "_chunked_divergence_loss", "unwrapped_student", _divergence, DIVERGENCE),
)


def _signature(original: Any) -> inspect.Signature:
    is_class = isinstance(original, type)
    return inspect.signature(partial(original.forward, None) if is_class else original)


def _unknown_version() -> str | None:
    version = str(getattr(imported("trl"), "__version__", None))
    return None if ".".join(version.split(".")[:2]) in VERSIONS else version


def _obstacle_at(seam: _Seam, original: Any) -> str | None:
    """Why no stand-in may take its place."""
    if version := _unknown_version():
        return f"TRL {version} keeps its own, unlike {' and '.join(VERSIONS)}"
    if not str(getattr(original, "__module__", None)).startswith("trl."):
        return f"something else has replaced TRL's {seam.attribute}"
    try:
        inspect.signature(seam.ours).bind(None, **_signature(original).parameters)
    except TypeError:
        return f"TRL's {seam.attribute} takes other arguments"
    return None


def obstacle() -> str | None:
    """Why a trainer that has been imported would not reach our ops."""
    for seam in _SEAMS:
        found = getattr(module := imported(seam.home), seam.attribute, None)
        if module and not isinstance(found, _StandIn):
            return _obstacle_at(seam, found) or "TRL keeps its own until kernelize is called here"
    return None


class _StandIn:
    """For a function, or for an autograd function, of which TRL calls only `apply`."""

    def __init__(self, seam: _Seam, original: Any, serves: Callable[[nn.Module], bool]) -> None:
        update_wrapper(self, original, updated=())
        self._seam, self._serves, self._signature = seam, serves, _signature(original)
        self._original = getattr(original, "apply", original)
        self._uncompiled = torch.compiler.disable(self._run)  # this imports Dynamo, which is slow

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._uncompiled(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        model = _calling_model(self._seam.home, self._seam.model)
        if model is not None and self._serves(model):
            ran, given = vars(model).setdefault(RAN, {}), self._signature.bind(*args, **kwargs)
            given.apply_defaults()
            try:
                result = self._seam.ours(model, **given.arguments)
            except _Declined as reason:
                ran[str(reason)] = False
            else:
                ran[self._seam.op] = True
                return result
        return self._original(*args, **kwargs)

    apply = __call__


class _Reference:
    """`trainer.ref_model`. Each read shows it to `prepare`, since `kernelize` may come later."""

    def __init__(self, prepare: Callable[[nn.Module, nn.Module | None], None]) -> None:
        self._prepare = prepare

    def __get__(self, trainer: Any, _: Any = None) -> Any:
        if trainer is None or "ref_model" not in vars(trainer):
            raise AttributeError("ref_model")
        policy, reference = vars(trainer).get("model"), vars(trainer)["ref_model"]
        if isinstance(policy, nn.Module) and isinstance(reference, nn.Module | None):
            self._prepare(policy, reference)
        return reference

    def __set__(self, trainer: Any, model: Any) -> None:
        vars(trainer)["ref_model"] = model

    def __delete__(self, trainer: Any) -> None:
        del vars(trainer)["ref_model"]


class _Precomputed:
    """With `precompute_ref_log_probs`, a trainer runs the reference while it is built.

    It keeps the results in files, by a hash of the weights. They depend on the kernels too.
    """

    def __init__(self, kernels_of: Callable[[nn.Module], str]) -> None:
        self._kernels_of = kernels_of

    def _kernels(self, trainer: Any) -> str:
        return self._kernels_of(trainer.ref_model or trainer.model)

    def __get__(self, trainer: Any, _: Any = None) -> Any:
        if trainer is None or _WEIGHTS not in vars(trainer):
            raise AttributeError(_WEIGHTS)
        weights = vars(trainer)[_WEIGHTS]
        return weights and weights + self._kernels(trainer)

    def __set__(self, trainer: Any, weights: str | None) -> None:
        vars(trainer).update(
            {_WEIGHTS: weights, _PRECOMPUTED_BY: weights and self._kernels(trainer)}
        )

    def _renew(self, trainer: Any) -> None:
        """If the kernels have changed since, and the reference is still at hand."""
        state, utils = vars(trainer), sys.modules[_UTILS]
        if not state.get(_WEIGHTS) or trainer.state.global_step:
            return
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if is_sharded or state.get(_PRECOMPUTED_BY, "") == (kernels := self._kernels(trainer)):
            return
        if utils.hash_module(trainer.ref_model or trainer.model) != state[_WEIGHTS]:
            return
        with torch.random.fork_rng([]):  # a data loader draws a seed
            for name in ("train", "eval"):
                state[f"{name}_dataset"] = _recomputed(trainer, state[f"{name}_dataset"], name)
        state[_PRECOMPUTED_BY] = kernels

    def renewing(self, base: Any, name: str) -> Callable[..., Any]:
        """In place of a method that `base` inherits."""

        @wraps(getattr(base, name))
        def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            self._renew(trainer)
            return getattr(super(base, trainer), name)(*args, **kwargs)

        return method


def _recomputed(trainer: Any, data: Any, name: str) -> Any:
    if isinstance(data, dict):
        return {key: _recomputed(trainer, part, key) for key, part in data.items()}
    columns = data.column_names if hasattr(data, "cache_files") else ()
    if not (stale := [x for x in columns if x.startswith("ref_") and x.endswith("_logps")]):
        return data
    args = trainer.args
    size = args.per_device_train_batch_size if name == "train" else args.per_device_eval_batch_size
    size = args.precompute_ref_batch_size or size
    return trainer._precompute_ref_logps(data.remove_columns(stale), name, size)


def _rebind(seam: _Seam, serves: Callable[[nn.Module], bool], module: ModuleType) -> None:
    original = getattr(module, seam.attribute, None)
    if not (isinstance(original, _StandIn) or _obstacle_at(seam, original)):
        setattr(module, seam.attribute, _StandIn(seam, original, serves))


def install(
    serves: Callable[[nn.Module], bool],
    prepare: Callable[[nn.Module, nn.Module | None], None],
    kernels_of: Callable[[nn.Module], str],
) -> None:
    """Now, or when TRL is imported.

    Args:
        serves: Whether a model's loss may be ours.
        prepare: Takes a trainer's model and its reference model or None, each time that is read.
        kernels_of: A text that tells one choice of kernels from another. It is empty for none.
    """

    def watch_references(module: ModuleType) -> None:
        base = getattr(module, "_BaseTrainer", None)
        if base and not any("ref_model" in vars(kind) for kind in base.__mro__):
            base.ref_model = _Reference(prepare)
        if base and not _unknown_version() and vars(base).keys().isdisjoint({_WEIGHTS, *_STARTS}):
            setattr(base, _WEIGHTS, precomputed := _Precomputed(kernels_of))
            for name in _STARTS:
                setattr(base, name, precomputed.renewing(base, name))

    if not (imported("trl") or find_spec("trl")):
        return
    when_imported(_BASE, watch_references)
    for seam in _SEAMS:
        when_imported(seam.home, partial(_rebind, seam, serves))
