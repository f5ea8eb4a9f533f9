"""An epilogue that asks what kind of thing an argument is never takes the wrong branch."""

import sys
from functools import partial, singledispatch
from numbers import Number

import pytest
import torch

import ridgeline as rl

A, ROW = torch.arange(4.0).view(2, 2), torch.tensor([3.0, 5.0])


class Layer:
    def finish(self, acc, k):
        return acc + k if hasattr(k, "shape") else acc


FUNCTIONS = [
    lambda acc, k: acc + k if isinstance(k, torch.Tensor) else acc,
    rl.epilogue(lambda acc, k: acc + k if torch.is_tensor(k) else acc),
    Layer().finish,
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
def test_only_what_arrives_as_it_is_may_be_asked_for_its_type(function, compiles):
    def run(k):
        return rl.gemm(A, A, epilogue=function, args=(k,))

    torch.compiler.reset()
    whole = torch.compile(run, backend="eager", fullgraph=True) if compiles else run
    assert torch.equal(whole(None), A @ A)
    with pytest.raises(Exception, match="asks about a stand-in"):
        whole(ROW)


def add_if_tensor(acc, k):
    return acc + k if torch.is_tensor(k) else acc


def through_another(acc, k):
    return add_if_tensor(acc, 2 * k)


@pytest.mark.parametrize(
    "helper",
    [
        *FUNCTIONS,
        through_another,
        lambda acc, k: acc * k if isinstance(k, Number) else acc,
        lambda acc, k: acc * k if getattr(k, "ndim", 0) else acc,
    ],
)
def test_a_helper_may_not_ask_either(helper):
    with pytest.raises(TypeError, match="asks about a stand-in"):
        rl.gemm(A, A, epilogue=lambda acc, k: helper(acc, k), args=(ROW,))


@pytest.mark.long
@pytest.mark.parametrize("epilogue", [None, through_another])
def test_nor_under_torch_compile(epilogue):
    def run(k):
        return rl.gemm(A, A, epilogue=epilogue or (lambda x, k: through_another(x, k)), args=(k,))

    torch.compiler.reset()
    with pytest.raises(TypeError, match="asks about a stand-in"):
        torch.compile(run, backend="eager")(ROW)


def is_number(k):
    return type(k) in (int, float)


def scale_by_numbers(acc, *factors):
    for factor in factors:
        acc = acc * factor if type(factor) is float else acc
    return acc


class Scaler(torch.nn.Module):
    def forward(self, acc, k):
        return acc * k if self.applies(k) else acc

    @staticmethod
    def applies(k):
        return is_number(k)


TYPED = {
    "global": lambda acc, k: acc * k if is_number(k) else acc,
    "computed": rl.epilogue(lambda acc, k: scale_by_numbers(acc, 2 * k)),
    "item": lambda acc, *ks: acc * ks[0] if type(ks[0]) is float else acc,
    "partial": partial(scale_by_numbers),
    "module": Scaler(),
}


@pytest.mark.parametrize("kind", TYPED)
def test_type_is_refused_wherever_it_is_asked(kind):
    debugger, table = sys.gettrace(), {"it": TYPED[kind]}
    for epilogue in (TYPED[kind], lambda acc, k: table["it"](acc, k)):
        with pytest.raises(TypeError, match=r"`type\(\w+\.\.\.\)` asks about a stand-in"):
            rl.gemm(A, A, epilogue=epilogue, args=(3.0,))
    assert sys.gettrace() is debugger


def test_a_helper_may_ask_for_the_type_of_a_real_number():
    found = rl.gemm(A, A, epilogue=lambda acc, k: scale_by_numbers(acc, 2.0) + k, args=(3.0,))
    assert torch.equal(found, A @ A * 2 + 3)


@pytest.mark.long
@pytest.mark.parametrize("kind", TYPED)
def test_type_is_refused_under_torch_compile(kind):
    torch.compiler.reset()
    run = torch.compile(lambda f: rl.gemm(A, A, epilogue=f, args=(3.0,)), backend="eager")
    with pytest.raises(TypeError, match="asks about a stand-in"):
        run(TYPED[kind])


def by_pattern(acc, k):
    match k:
        case float():
            return acc * k
    return acc


def by_trying(acc, k):
    try:
        return acc * float(k)
    except TypeError:
        return acc


@singledispatch
def by_dispatch(k, acc):
    return acc


by_dispatch.register(float, lambda k, acc: acc * k)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "epilogue",
    [
        by_pattern,
        by_trying,
        lambda acc, k: by_dispatch(k, acc),
        lambda acc, k: acc * k if k.__class__ is float else acc,
        lambda acc, k: acc * k if k in {2, 3} else acc,
        lambda acc, k: acc * {3: 3.0}.get(k, 1.0),
    ],
)
def test_other_ways_to_tell_a_number_are_refused(epilogue, compiles):
    def run():
        return rl.gemm(A, A, epilogue=epilogue, args=(3.0,))

    torch.compiler.reset()
    with pytest.raises(TypeError, match=r"a stand-in|exists only in the kernel"):
        (torch.compile(run, backend="eager") if compiles else run)()


def test_a_helper_may_ask_about_other_things():
    def scaled(k, factor):
        return factor * rl.math.abs(k) + (factor * k if isinstance(factor, torch.Tensor) else 0)

    found = rl.gemm(A, A, epilogue=lambda acc, k: acc + scaled(k, ROW), args=(ROW,))
    torch.testing.assert_close(found, A @ A + ROW * ROW.abs() + ROW * ROW)


def halved(k, factor):
    return k / 2 if isinstance(factor, str) else k


@pytest.mark.long
def test_under_torch_compile_too():
    def run(k):
        return rl.gemm(A, A, epilogue=lambda acc, k: acc + halved(k, "half"), args=(k,))

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(run, backend="eager")(ROW), A @ A + ROW / 2)


MISSING = object()
MODES = [False, pytest.param(True, marks=pytest.mark.long)]


def compiled_if(compiles, function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", **options) if compiles else function


def after_a_graph_break(acc, p, q):
    torch._dynamo.graph_break()
    return acc * 2 if isinstance(acc, torch.Tensor) else acc


@pytest.mark.parametrize("compiles", MODES)
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, p, q: acc * len(str(p)),
        lambda acc, p, q: acc * 2 if f"{p}".startswith("tensor") else acc,
        lambda acc, p, q: acc * len(repr([p])),
        lambda acc, p, q: acc if p is q else acc + p,
        lambda acc, p, q: acc if p is ROW else acc + p,
        lambda acc, *ks: acc if ks[0] is ks[1] else acc * 2,
        lambda acc, p, q: acc if id(p) == id(q) else acc + p,
        lambda acc, p, q: acc * 2 if isinstance(acc, torch.Tensor) else acc,
        after_a_graph_break,
    ],
)
def test_text_identity_and_the_accumulators_type_are_refused(epilogue, compiles):
    run = compiled_if(compiles, lambda: rl.gemm(A, A, epilogue=epilogue, args=(ROW, ROW)))
    with pytest.raises(TypeError, match=r"a stand-in|exists only in the kernel"):
        run()


class Holder:
    def __init__(self, helper):
        self.helper = helper

    def __call__(self, acc):
        return self.helper(acc, acc)


@pytest.mark.parametrize("compiles", MODES)
@pytest.mark.parametrize("helper", [add_if_tensor, lambda x, k: x if type(k) is float else -x])
def test_so_is_a_question_behind_a_closure_or_an_attribute(helper, compiles):
    for epilogue in (lambda acc: helper(acc, acc), Holder(helper)):
        with pytest.raises(TypeError, match="asks about a stand-in"):
            compiled_if(compiles, lambda f: rl.gemm(A, A, epilogue=f))(epilogue)


@pytest.mark.parametrize("compiles", MODES)
def test_what_a_stand_in_answers_rightly_may_be_asked(compiles, capsys):
    def epilogue(acc, k=MISSING):
        print(acc, f"{k}")
        y = acc if k is MISSING else acc + k
        return y[0] if isinstance(y, tuple | list) else y if y is not acc else -y

    run = compiled_if(compiles, lambda: rl.gemm(A, A, epilogue=epilogue, args=(ROW,)))
    assert torch.equal(run(), A @ A + ROW)
    assert "<stand-in> <stand-in>" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kind", ["torch", "numpy", "inference", pytest.param("compiled", marks=pytest.mark.long)]
)
def test_an_operand_may_not_change_after_it_is_used(kind):
    def epilogue(acc):
        row[0] += 1
        y = acc + row
        if changes_later:
            row[0] += 1
        return y

    a = A.numpy() if kind == "numpy" else A
    run = compiled_if(kind == "compiled", lambda: rl.gemm(a, a, epilogue=epilogue))
    with torch.inference_mode(kind == "inference"):
        row, changes_later = a[0] * 0, False
        if kind != "inference":
            assert run().tolist() == [[3, 3], [7, 11]]
        changes_later = True
        with pytest.raises((ValueError, RuntimeError), match=r"in place after|Inplace update"):
            run()


def test_operands_count_as_floats_whatever_their_dtype(device):
    zeros = torch.zeros(2, 2, device=device)
    mask, byte, half = (
        zeros[0].add(x).to(t) for x, t in ((1, bool), (200, torch.uint8), (0.1, torch.half))
    )

    def of_args(acc, mask, byte, half):
        return acc + (mask + mask), acc + (byte + byte), acc + (half == 0.1)

    found = rl.gemm(zeros, zeros, epilogue=of_args, args=(mask, byte, half))
    torch.testing.assert_close(found, of_args(zeros, mask.float(), byte.float(), half.float()))
    assert [x[0, 0] for x in found] == [2, 400, 0]
