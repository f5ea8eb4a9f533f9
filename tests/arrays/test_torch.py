"""Kernels and ops under PyTorch's compiler, autograd and other machinery."""

import gc
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ridgeline as rl
from ridgeline import spec
from tests.support.kernels import both_kernel, scale_kernel
from tests.support.processes import run_python

BACKENDS = ["aot_eager", "inductor"]


def chain(x, weight):
    normed = rl.rms_norm(x * 2, weight, eps=1e-5, out_dtype=torch.float32)
    return rl.silu_and_mul(rl.swiglu(normed, normed)) * 2


def leaves(rows, device, width=64):
    shapes = ((rows, 3, width), (width,))
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def results(function, arrays):
    y = function(*arrays)
    return y, *torch.autograd.grad(y.sum(), arrays)


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_ops_compile_once_for_all_shapes(device, compiled, backend):
    function = compiled(chain, backend=backend, dynamic=True)
    for rows, width in ((7, 64), (9, 64), (33, 250)):
        arrays = leaves(rows, device, width)
        with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
            torch.testing.assert_close(results(function, arrays), results(chain, arrays))


@pytest.mark.parametrize("backend", ["eager", *BACKENDS])
@pytest.mark.long
def test_a_kernel_compiles_with_no_further_code(device, compiled, backend):
    scale = scale_kernel()

    def both_forms(x, a, y):
        scale(x + 1, a, y)
        return scale(y, 2.0) + 1

    function = compiled(both_forms, backend=backend)
    for count, a in ((8, 3.0), (8, 5.0), (300, 0.5)):
        x, y = torch.randn(count, device=device), torch.zeros(count, device=device)
        torch.testing.assert_close(function(x, a, y), (x + 1) * a * 2 + 1)
        torch.testing.assert_close(y, (x + 1) * a)


def test_updates_shapes_and_sizing_integers_compile(device, compiled):
    n, k = spec.Var("n", "int64"), spec.Var("k", "int64")
    x = spec.Tensor("x", [n], "float32", access="update")
    y = spec.Tensor("y", [n + k], "float32", access="write", zeroed=True)
    bump = both_kernel("bump", [x], [x], "float* x", "x[0] += 1;")
    pad = both_kernel("pad", [x, spec.Shape("s", [k]), y], [x, y], "float* x, float* y", "*y = *x;")

    def function(values):
        bump(values)
        return pad(values, (values.shape[0] - 1,))

    for count in (3, 4):
        values = torch.ones(count, device=device)
        assert compiled(function, dynamic=True)(values).tolist() == [2] + [0] * (2 * count - 2)
        assert values[0] == 2


@pytest.mark.long
def test_the_very_first_use_may_be_inside_compile():
    code = """
        import ridgeline as rl, torch
        x = torch.ones(2, 8, requires_grad=True)
        norm = lambda x: rl.rms_norm(x, eps=0.0)
        function = torch.compile(norm, fullgraph=True, backend="aot_eager")
        function(x).sum().backward()
        print(function(x).sum().item(), x.grad.abs().sum().item())
    """
    assert run_python(code) == "16.0 0.0\n"


def test_no_tensor_outlives_its_call(device):
    class Tagged(torch.Tensor):
        pass

    for kind in (torch.Tensor, Tagged):  # a subclass takes the path of compiled graphs
        gc.disable()
        try:
            x = torch.randn(3, 88, device=device).as_subclass(kind)
            y = rl.rms_norm(x)
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
            del x, y
            assert [storage() for storage in storages] == [None, None]
        finally:
            gc.enable()


@pytest.mark.gpu
def test_compile_with_cuda_graphs(compiled):
    function = compiled(chain, mode="reduce-overhead")
    for _ in range(4):
        arrays = leaves(5, "cuda")
        torch.testing.assert_close(results(function, arrays), results(chain, arrays))


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_a_users_op(device, compiled, backend):
    scale, outside = scale_kernel(), {"factor": 2.0}
    op = rl.Op(
        "scaled",
        lambda x, a: scale(x, a * outside["factor"]),
        lambda ctx, dy: scale(dy.contiguous(), ctx.saved[1] * outside["factor"]),
    )
    function = compiled(lambda x: op(x, 3.0), backend=backend) if backend else lambda x: op(x, 3.0)
    for outside["factor"] in (2.0, 5.0):
        x = torch.ones(4, device=device, requires_grad=True)
        y, dx = results(function, [x])
        assert y.tolist() == dx.tolist() == [3 * outside["factor"]] * 4


def test_an_op_with_two_outputs_that_saves_one():
    seen = []

    def backward(ctx, dexp, dproduct):
        seen.append(ctx.needs_grad)
        exp, b = ctx.saved
        return dexp * exp + dproduct * b, None

    op = rl.Op(
        "pair", lambda a, b: (a.exp(), a * b), backward, save=lambda args, outs: (outs[0], args[1])
    )
    a, b = torch.randn(3, dtype=torch.float64, requires_grad=True), torch.randn(3).double()
    assert torch.autograd.gradcheck(op, (a, b))
    assert set(seen) == {(True, False)}


def test_a_backward_that_leaves_out_a_gradient():
    op = rl.Op("add", lambda a, b: a + b, lambda ctx, dy: dy)
    a = torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="expected a gradient, or None, for argument 1"):
        op(a, a * 2).backward()


def test_tracers_see_the_kernels():
    x, weight = (leaf.detach() for leaf in leaves(2, "cpu"))
    expected = chain(x, weight)  # leaves warm plans, which tracing must not use
    graph = make_fx(chain)(torch.zeros_like(x), weight)
    assert torch.equal(graph(x, weight), expected)
    assert chain(x.to("meta"), weight.to("meta")).shape == expected.shape
    with FakeTensorMode() as mode:
        assert chain(mode.from_tensor(x), mode.from_tensor(weight)).shape == expected.shape


def test_subclasses_checkpoints_and_inference_mode(device):
    class Tagged(torch.Tensor):
        pass

    arrays = leaves(2, device)
    expected = results(chain, arrays)
    recomputed = results(lambda *a: checkpoint(chain, *a, use_reentrant=False), arrays)
    assert all(map(torch.equal, recomputed, expected))
    assert torch.equal(chain(arrays[0].as_subclass(Tagged), arrays[1]), expected[0])
    with torch.inference_mode():
        x = arrays[0].clone()
        assert torch.equal(chain(x, arrays[1]), expected[0])
        assert rl.rms_norm(x, out=x) is x


@pytest.mark.long
def test_cpu_kernels_follow_torchs_thread_count_and_survive_a_fork():
    code = """
        import os, signal, numpy, torch, ridgeline as rl
        x = numpy.ones((512, 4096), "float32")
        rl.rms_norm(x[:1])
        for threads in (1, 5):
            torch.set_num_threads(threads)
            before = set(os.listdir("/proc/self/task"))
            rl.rms_norm(x)
            print(len(set(os.listdir("/proc/self/task")) - before))
        if not os.fork():
            signal.alarm(60)
            os._exit(0 if (rl.rms_norm(x, eps=0.0) == 1).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(code).split() == ["0", "4", "0"]


@pytest.mark.long
def test_a_fork_before_the_import_is_survived_too():
    code = """
        import os, signal, numpy, torch
        torch.set_num_threads(2)
        torch.ones(2**22).sum()
        if not os.fork():
            signal.alarm(60)
            import ridgeline as rl
            os._exit(0 if rl.rms_norm(numpy.ones((512, 512), "float32")).all() else 1)
        print(os.wait()[1])
    """
    assert run_python(code) == "0\n"


def test_a_redefined_kernel_gets_a_new_graph(compiled):
    x, holder = spec.Tensor("x", [2], "float32"), {}
    function = compiled(lambda values: holder["kernel"](values), backend="aot_eager")
    for size in (1, 3):
        holder.clear()
        gc.collect()
        y = spec.Tensor("y", [size], "float32", access="write", zeroed=True)
        holder["kernel"] = both_kernel("redefined", [x, y], [y], "float* y", "")
        assert function(torch.ones(2)).tolist() == [0] * size


def test_an_op_may_not_overwrite_what_requires_grad():
    op = rl.Op("double", lambda x: x.mul_(2) + 0, lambda ctx, dy: 2 * dy, save=lambda *_: ())
    with pytest.raises(NotImplementedError, match="overwrote an argument"):
        op(torch.ones(1, requires_grad=True) + 0)


def test_a_graph_traced_without_gradients_does_not_lose_them():
    graph = make_fx(lambda x: rl.rms_norm(x))(torch.ones(8))
    with pytest.raises(NotImplementedError, match="without its gradient"):
        graph(torch.ones(8, requires_grad=True))


def test_a_kernel_that_writes_through_an_address_is_not_dropped():
    x, pointer, count = spec.Tensor("x", [1], "float32"), spec.DataPointer("p"), torch.zeros(1)
    bump, address = (
        both_kernel("bump", [x, pointer], [pointer], "float* p", "*p += 1;"),
        count.data_ptr(),
    )
    function = torch.compile(lambda x: (bump(x, address), x + 1)[1], backend="aot_eager")
    function(torch.ones(1)), function(torch.ones(1))
    assert count.item() == 2


def test_a_list_of_outputs_and_a_bare_saved_array():
    x = torch.ones(2, requires_grad=True)
    sum(rl.Op("pair", lambda x: [x * 1, x * 2], lambda ctx, a, b: a + 2 * b)(x)).sum().backward()
    assert x.grad.tolist() == [3, 3]
    with pytest.raises(TypeError, match="save of exp: expected a tuple"):
        rl.Op("exp", torch.exp, lambda ctx, dy: dy * ctx.saved[0], save=lambda args, y: y)(x)


def test_it_compiles_while_another_thread_imports(compiled, busy_importer):
    def step(x):
        logits = rl.linear(rl.rms_norm(x), x, epilogue=lambda acc: x[0] * rl.math.silu(acc))
        return rl.linear_cross_entropy(logits, x, torch.arange(8))

    x = torch.randn(8, 8)
    assert torch.equal(compiled(step, backend="eager")(x), step(x))
