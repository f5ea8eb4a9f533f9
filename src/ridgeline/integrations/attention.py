"""What transformers' attention functions compute, told from the names that their code uses."""

import dis
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..system.modules import imported
from .transformers import is_theirs

_SDPA = "transformers.integrations.sdpa_attention", "sdpa_attention_forward"
SETTINGS = ("head_dim", "num_key_value_groups", "training")  # of the module
# Each model has its own copy of the eager function. With any other name, it does something more.
_EAGER_NAMES = {
    *SETTINGS,
    *"""F contiguous dropout dtype float32 functional matmul nn repeat_kv size softmax to torch
    transpose""".split(),  # noqa: SIM905
}
_SINK_NAMES = {"cat", "expand", "max", "reshape", "shape", "sinks", "values"}
_OPERANDS = 5  # the module, q, k, v and the mask


class Meaning(NamedTuple):
    is_eager: bool  # it takes no mask for no mask, adds the one that it gets, and returns weights
    has_softcap: bool
    has_sinks: bool  # which are the module's
    others: tuple[str, ...]  # the options that `attention` lacks. It ignores those not named here
    mask_name: str


def meaning_of(function: Callable[..., Any]) -> Meaning | None:
    """None unless it is transformers' own, and computes what `attention` can."""
    code, home = function.__code__, function.__globals__.get("__name__", "")
    names = {*code.co_names}
    is_eager, has_sinks = (home, code.co_name) != _SDPA, names >= _SINK_NAMES
    if is_eager:
        known = _EAGER_NAMES | (_SINK_NAMES if has_sinks else set())
        known |= {"tanh"} if "softcap" in code.co_varnames else set()
        is_plain = code.co_name == "eager_attention_forward" and not code.co_freevars
        if not (is_theirs(home) and is_plain and {"matmul", "softmax"} <= names <= known):
            return None
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    options = {*parameters[_OPERANDS:], "output_attentions"}
    options |= {x for x in code.co_consts if type(x) is str and x.isidentifier()}
    has_softcap = "tanh" in names
    handled = {"scaling", "dropout", *["softcap"] * has_softcap, *["is_causal"] * (not is_eager)}
    mask_name = parameters[_OPERANDS - 1]
    loads = str([x.argval for x in dis.get_instructions(code) if "LOAD_FAST" in x.opname])
    is_heeded = "scaling" in options and all(repr(x) in loads for x in ("scaling", mask_name))
    if not is_heeded or any(function.__defaults__ or ()) or function.__kwdefaults__:
        return None
    others = tuple(sorted(options - handled))
    return Meaning(is_eager, has_softcap, has_sinks, others, mask_name)


def is_look_up(function: Any) -> bool:
    """Whether it is what a layer asks for its attention function."""
    interface = getattr(imported("transformers.modeling_utils"), "AttentionInterface", None)
    return function is not None and function is getattr(interface, "get_interface", None)


def settings_of(module: Any) -> dict[str, Any]:
    """All that an eager function reads of its module, but for the sinks."""
    return {name: getattr(module, name, None) for name in SETTINGS}


def eager_weights(function: Any, settings: Any, options: Any, mask: Any, *heads: Any) -> Any:
    """The weights that an eager function returns for q, k and perhaps sinks, under `mask()`."""
    q, k, *sinks = heads
    module = SimpleNamespace(**settings, sinks=sinks[0] if sinks else None)
    return function(module, q, k, k[..., :0], mask(), **options)[1]
