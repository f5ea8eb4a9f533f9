"""From the arguments of `gemm` to a traced graph, and from that to something to call."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from ...arrays import common_adapter, has_no_framework
from ...arrays.library import allows_tf32, is_array
from ...arrays.opaque import opaque, specialized, without_symbolic_floats
from ...errors import ArgumentTypeError, ArgumentValueError
from ...fusion import functions, tracing
from ...fusion.evaluation import evaluate
from ...fusion.graph import REDUCTIONS, Graph, Node, Result, split_at_reductions
from ...fusion.values import TILE, Tape, Value
from ...spec.dtypes import dtype_name
from ..operands import check_choice, check_out_dtype
from .arithmetic import PRECISIONS, wide_dtype
from .config import MAX_SPLITS, GemmConfig
from .conv.convolution import Convolution
from .conv.geometry import RESULTS as _CONVOLUTIONS
from .conv.gradients import ConvolutionOp
from .gradients import ListOp, ProductOp
from .kernel_library import KernelLibrary
from .lists import product_list, shares
from .product import Options, product

MAX_ARRAYS, MAX_NUMBERS = 12, 48

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": functions.relu,
    "leaky_relu": functions.leaky_relu,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "silu": functions.silu,
    "hardswish": functions.hardswish,
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
}

# Takes the factors and the extras, (alpha, c, beta, *biases, *args) and `out`.
Call: TypeAlias = Callable[[tuple[Any, ...], tuple[Any, ...], Any], Any]


# A call's options are a plain tuple, which is quick to make and to hash: the op, `activation`,
# `out_dtype`, `split_k`, `config`, `precision`, the extras' names, whether `alpha` counts, and the
# number of products if they are a list, or else 0.


class Trace(NamedTuple):
    nodes: tuple[Node, ...]
    results: tuple[Result, ...]
    returns_tuple: bool
    names: tuple[str, ...]  # of what was given, and then of what was captured
    captured: tuple[Any, ...]


def check_options(
    op: str, activation: Any, out_dtype: Any, split_k: Any, config: Any, precision: Any, *_: Any
) -> None:
    if precision is not None:
        check_choice(op, "precision", precision, list(PRECISIONS))
    if activation is not None:
        check_choice(op, "activation", activation, list(ACTIVATIONS))
    if not isinstance(out_dtype, Hashable):  # the others are checked against the factors
        check_out_dtype(op, out_dtype)
    if split_k is not None and not (type(split_k) is int and 1 <= split_k <= MAX_SPLITS):
        raise ArgumentValueError(
            f"{op}: split_k: expected an int from 1 to {MAX_SPLITS}, got {split_k!r}"
        )
    if config is not None and not isinstance(config, GemmConfig):
        raise ArgumentTypeError(
            f"{op}: config: expected an rl.GemmConfig, got {type(config).__name__}"
        )
    if config is not None and split_k is not None and config.split_k not in (1, split_k):
        raise ArgumentValueError(
            f"{op}: split_k: expected {config.split_k}, as in config, got {split_k}"
        )


def _check_gated(op: str, counts: tuple[int, int], absent: dict[str, Any], epilogue: Any) -> None:
    accumulators, biases = counts
    name = "weight" if op == "linear" else "b"
    if accumulators not in (1, 2):
        raise ArgumentValueError(f"{op}: {name}: expected an array or a pair, got {accumulators}")
    if biases not in (1, accumulators):
        raise ArgumentValueError(f"{op}: bias: expected one for each {name}, got {biases}")
    if accumulators == 2 and epilogue is None:
        raise ArgumentValueError(
            f"{op}: epilogue: expected a function of two accumulators, since {name} is a pair, "
            "got None"
        )
    for option, value in absent.items():
        if accumulators == 2 and value is not None:
            raise ArgumentValueError(
                f"{op}: {option}: expected None, since {name} is a pair: put it in the epilogue"
            )


def trace_call(
    options: tuple[Any, ...], counts: tuple[int, int], epilogue: Any, given: Sequence[Any]
) -> Trace:
    (op, activation, *_, has_alpha, products), (accumulators, biases) = options, counts
    given = given[: len(given) // max(1, products)]
    _check_gated(op, counts, {"c": given[1], "activation": activation}, epilogue)
    count = len(given) - 3 - biases
    if count and epilogue is None:
        raise ArgumentValueError(f"{op}: args: expected none without an epilogue, got {count}")
    names = ["alpha", "c", "beta", *(["bias"] if biases == 1 else ["bias[0]", "bias[1]"])]
    names += [f"args[{index}]" for index in range(count)]

    tape = Tape()
    sums = [tape.add(("accumulator", (), index), TILE) for index in range(accumulators)]
    values = []
    for name, value in zip(names, given, strict=True):
        is_switch = name.startswith("args") and isinstance(value, bool | str)
        is_absent = value is None and name not in ("alpha", "beta")
        values.append(value if is_switch or is_absent else tape.input(name))
    alpha, c, beta = values[:3]
    sums = [
        _ready_made(
            total * alpha if has_alpha else total, c, beta, values[3 + index % biases], activation
        )
        for index, total in enumerate(sums)
    ]
    returned = sums[0]
    if epilogue is not None:
        returned = tracing.run(op, epilogue, [*sums, *values[3 + biases :]])
    results = tracing.results_of(op, returned, sums[0])
    names += [f"closure[{index}]" for index in range(len(tape.captured))]
    arrays = sum([is_array(value) for value in (*given, *tape.captured)])
    if arrays > MAX_ARRAYS or len(names) - arrays > MAX_NUMBERS:
        raise ArgumentValueError(
            f"{op}: epilogue: expected at most {MAX_ARRAYS} arrays and {MAX_NUMBERS} numbers, "
            f"got {arrays} and {len(names) - arrays}"
        )
    is_tuple = isinstance(returned, tuple | list)
    return Trace(tuple(tape.nodes), results, is_tuple, tuple(names), tuple(tape.captured))


def _ready_made(total: Value, c: Any, beta: Any, bias: Any, activation: str | None) -> Any:
    if c is not None:  # as in BLAS, a beta of 0 hides whatever c holds
        zero = total.tape.constant(0)
        total = total + beta * functions.where(beta == zero, zero, c)
    if bias is not None:
        total = total + bias
    return total if activation is None else ACTIVATIONS[activation](total)


class _Traced:
    """A graph, ready to run: the kernel's part of it, and whatever follows its reductions."""

    def __init__(self, graph: Graph, options: Options, names: tuple[str, ...], as_tuple: bool):
        fused, self._tail = split_at_reductions(graph)
        self._product = product(fused, options)
        # Under torch.compile a routine is given every result, and could not tell a new one.
        self._into_out = product(fused, options._replace(keeps_rows="scatter" in options.extras))
        self._op = (ConvolutionOp if options.family else ProductOp)(self._product)
        self._names, self._as_tuple = names, as_tuple
        count = self._product.inputs.start
        picked = *range(count), *(count + names.index(x) for x in fused.inputs)
        self._pick = itemgetter(*picked) if picked[1:] else itemgetter(slice(1))
        self._is_plain = not (self._tail or as_tuple)
        self._takes_out = len(graph.results) == 1 and not (
            self._tail or fused.positions(*REDUCTIONS)
        )

    def _with_gradient(self, *args: Any) -> Any:
        return self._op(*args[: self._product.inputs.stop])

    def _finish(
        self, tail: Graph, factors: Sequence[Any], given: Sequence[Any], results: Sequence[Any]
    ) -> Any:
        values = dict(zip(self._names, given, strict=True))
        has_row_groups = "offsets" in self._product.options.extras and factors[1].ndim == 3
        for name in tail.inputs if has_row_groups else ():
            if getattr(values.get(name), "ndim", 0) > 2:
                raise ArgumentValueError(
                    f"{self._op.name}: {name}: expected no value for each group in arithmetic on "
                    "reductions: apply it before the reduction"
                )
        values |= {f"result {index}": result for index, result in enumerate(results)}
        inputs, factor = [values[name] for name in tail.inputs], factors[0]
        dtype = wide_dtype(dtype_name(factor.dtype))
        common_adapter(self._op.name, ["the factors", *tail.inputs], [factor, *inputs])
        library = KernelLibrary(dtype) if has_no_framework(factor) else None
        try:
            return evaluate(tail, inputs, dtype, library=library)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentValueError(
                f"{self._op.name}: epilogue: the arithmetic on its reductions fails: {error}"
            ) from error

    def __call__(self, factors: tuple[Any, ...], given: tuple[Any, ...], out: Any) -> Any:
        routine, args = self._product.routine, self._pick(factors + given)
        if out is None:
            results = routine.call(args + self._product.no_outputs, self._with_gradient)
        elif self._takes_out:
            results = self._into_out.routine(*args, out)
        else:
            raise ArgumentValueError(
                f"{self._op.name}: out: expected None, since the epilogue returns more than one "
                "array or a reduction"
            )
        if self._is_plain:
            return results
        return self._returned(factors, given, results if isinstance(results, tuple) else (results,))

    def _returned(
        self, factors: Sequence[Any], given: Sequence[Any], results: Sequence[Any]
    ) -> Any:
        if self._tail:
            results = self._finish(self._tail, factors, given, results)
        return tuple(results) if self._as_tuple else results[0]

    def call_list(
        self, count: int, factors: tuple[Any, ...], given: tuple[Any, ...], _: Any
    ) -> Any:
        """`factors` and `given` are those of each product in turn."""
        listed = product_list(self._product.graph, self._product.options, count)
        calls = list(zip(shares(factors, count), shares(given, count), strict=True))
        args = tuple([x for leading, rest in calls for x in self._pick((*leading, *rest))])
        results = listed.routine.call(args + listed.no_outputs, lambda *_: ListOp(listed)(*args))
        each = shares(results if isinstance(results, tuple) else (results,), count)
        return [self._returned(*call, own) for call, own in zip(calls, each, strict=True)]


_traced = lru_cache(maxsize=256)(_Traced)


def _options(options: tuple[Any, ...]) -> Options:
    op, _, out_dtype, split_k, config, precision, extras, *_ = options
    if config and split_k:
        config = replace(config, split_k=split_k)
    stored = None if out_dtype is None else dtype_name(out_dtype)
    family = Convolution if op in _CONVOLUTIONS else None
    return Options(op, stored, split_k, config, precision, extras, family=family)


def _joined(
    options: tuple[Any, ...], given: tuple[Any, ...], captured: tuple[Any, ...]
) -> tuple[Any, ...]:
    return tuple([x for own in shares(given, max(1, options[-1])) for x in (*own, *captured)])


def prepare(options: tuple[Any, ...], trace: Trace) -> Call:
    graph = Graph(trace.nodes, trace.results)
    traced = _traced(graph, _options(options), trace.names, trace.returns_tuple)
    call: Call = partial(traced.call_list, options[-1]) if options[-1] else traced.__call__
    if not trace.captured:
        return call
    return lambda factors, given, out: call(factors, _joined(options, given, trace.captured), out)


@opaque
def _call_from_graph(
    options: tuple[Any, ...], fields: Any, trace: Any, factors: Any, given: Any, out: Any
) -> Any:
    options, fields, trace = specialized((options, fields, trace))
    config = GemmConfig(**dict(fields)) if fields else None
    # Dynamo guards PyTorch's setting, but could not read it.
    precision = options[5] or ("tf32" if allows_tf32(factors[0]) else None)
    call = prepare((*options[:4], config, precision, *options[6:]), Trace._make((*trace, ())))
    return call(factors, without_symbolic_floats(given, factors[0]), out)


def call_traced(
    options: tuple[Any, ...],
    counts: tuple[int, int],
    epilogue: Any,
    factors: tuple[Any, ...],
    given: tuple[Any, ...],
    out: Any,
) -> Any:
    """Under torch.compile, Dynamo reads the epilogue, and so guards all that it depends on."""
    check_options(*options)
    # With dynamic=True even a default is symbolic, and would cost a kernel of its own.
    given = tuple([1.0 if type(x) is float and x == 1 else x for x in given[:3]]) + given[3:]
    trace, config = trace_call(options, counts, epilogue, given), options[4]
    fields = tuple([(name, getattr(config, name)) for name in _CONFIG_FIELDS if config])
    constants = (*options[:4], None, *options[5:])
    return _call_from_graph(
        constants, fields, trace[:4], factors, _joined(options, given, trace.captured), out
    )


_CONFIG_FIELDS = tuple(GemmConfig.__dataclass_fields__)
