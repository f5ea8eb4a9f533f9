"""Higher derivatives, batched backwards and torch.func, against PyTorch's own ops in float64."""

from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian, vjp
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ridgeline as rl
from ridgeline.ops.rows.rotary import rotate_halves
from tests.support.kernels import scale_kernel
from tests.support.processes import run_python

ROWS, MATRIX, VECTOR = (4, 8), (6, 8), (8,)
IMAGE, FILTER = (1, 2, 4, 4), (3, 2, 2, 2)
LOSS = {"label_smoothing": 0.1, "z_loss": 0.2, "softcap": 3.0}


def ints(like, *values):
    return torch.tensor(values, device=like.device)


def ramp(like, *shape):
    return torch.arange(np.prod(shape), device=like.device).reshape(shape).to(like.dtype) / 7 + 0.5


def target(like):
    return ints(like, 1, -100, 5, 0)


def plain_loss(logits, reduction):
    x, counts = 3 * (logits / 3).tanh(), target(logits) >= 0
    weight, z = ramp(x, x.shape[-1]), 0.2 * x.logsumexp(-1).square() * counts
    loss = F.cross_entropy(x, target(x), weight, reduction=reduction, label_smoothing=0.1)
    return loss + {"none": z, "sum": z.sum(), "mean": z.sum() / 3}[reduction]


def loss_cases(reduction):
    def options(x, classes):
        return {"weight": ramp(x, classes), "reduction": reduction, **LOSS}

    return {
        f"cross_entropy {reduction}": (
            [ROWS],
            lambda x: rl.cross_entropy(x * 1, target(x), overwrite_logits=True, **options(x, 8)),
            lambda x: plain_loss(x, reduction),
        ),
        f"linear_cross_entropy {reduction}": (
            [ROWS, MATRIX, (6,)],
            lambda x, w, b: rl.linear_cross_entropy(x, w, target(x), bias=b, **options(x, 6)),
            lambda x, w, b: plain_loss(F.linear(x, w, b), reduction),
        ),
    }


def tables(like, rows, width):
    return ramp(like, rows, width).cos(), ramp(like, rows, width).sin()


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def turned_neighbours(x):
    cos, sin = (table[ints(x, 2, 0, 4, 2)] for table in tables(x, 5, 3))
    a, b = x[:, 0:6:2], x[:, 1:6:2]
    return torch.cat(
        [torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(1), x[:, 6:]], 1
    )


def with_reductions(acc, scale):
    h = rl.math.gelu(acc * scale) + rl.math.exp(acc / 4)
    return h, rl.math.rsqrt(rl.math.mean(h * h, -1)), rl.math.max(h, 0)


def glu(gate, up):
    return rl.math.silu(gate) * up


def twice_in_a_sum(a, b):
    return rl.math.tanh(a + b + a)


CASES = {
    "rms_norm": (
        [ROWS, VECTOR, VECTOR],
        lambda x, w, b: rl.rms_norm(x, w, b, eps=0.1, weight_offset=1.0),
        lambda x, w, b: x * (x.square().mean(-1, True) + 0.1).rsqrt() * (w + 1) + b,
    ),
    "add_layer_norm": (
        [ROWS, ROWS, VECTOR, VECTOR],
        rl.add_layer_norm,
        lambda x, r, w, b: ((x + r - (x + r).mean(-1, True)) * w / spread(x + r) + b, x + r),
    ),
    "softmax": ([ROWS], lambda x: rl.softmax(x, 0), lambda x: x.softmax(0)),
    "log_softmax": ([ROWS], rl.log_softmax, lambda x: x.log_softmax(-1)),
    "swiglu": ([ROWS, ROWS], rl.swiglu, lambda gate, up: F.silu(gate) * up),
    "geglu of one array twice": ([ROWS], lambda x: rl.geglu(x, x), lambda x: F.gelu(x) * x),
    "gelu_and_mul": (
        [ROWS],
        lambda x: rl.gelu_and_mul(x, approximate="tanh"),
        lambda x: F.gelu(x[:, :4], approximate="tanh") * x[:, 4:],
    ),
    "rotary": (
        [ROWS],
        lambda x: rl.rotary(x, *tables(x, 5, 3), interleaved=True, positions=ints(x, 2, 0, 4, 2)),
        turned_neighbours,
    ),
    "rotate_halves": (
        [ROWS, ROWS],
        lambda q, k: rotate_halves(q, k, *tables(q, 4, 8), None),
        lambda q, k: (turned(q, *tables(q, 4, 8)), turned(k, *tables(q, 4, 8))),
    ),
    **loss_cases("mean"),
    **loss_cases("sum"),
    **loss_cases("none"),
    "linear": (
        [(2, 2, 8), MATRIX, (6,)],
        lambda x, w, b: rl.linear(x, w, b, alpha=0.5, activation="tanh"),
        lambda x, w, b: (0.5 * x @ w.T + b).tanh(),
    ),
    "gemm": ([ROWS, (8, 6), (4, 6)], rl.gemm, lambda a, b, c: a @ b + c),
    "reductions": (
        [ROWS, MATRIX, (6,)],
        lambda x, w, s: rl.linear(x, w, epilogue=with_reductions, args=(s,)),
        lambda x, w, s: with_reductions(x @ w.T, s),
    ),
    **{
        function.__name__: (
            [ROWS, MATRIX, MATRIX],
            lambda x, v, w, f=function: rl.linear(x, (v, w), epilogue=f),
            lambda x, v, w, f=function: f(x @ v.T, x @ w.T),
        )
        for function in (glu, twice_in_a_sum)
    },
    "gather and scatter": (
        [ROWS, MATRIX],
        lambda x, w: rl.linear(
            x, w, activation="silu", gather_a=ints(x, 3, 0, 3), scatter=ints(x, 1, 2, 0)
        ),
        lambda x, w: F.silu(x[ints(x, 3, 3, 0)] @ w.T),
    ),
    "groups of rows": (
        [ROWS, (2, 8, 6), (2, 6)],
        lambda a, b, c: rl.grouped_gemm(a, b, offsets=ints(a, 1, 4), bias=c, activation="gelu"),
        lambda a, b, c: F.gelu(torch.cat([a[:1] @ b[0] + c[0], a[1:] @ b[1] + c[1]])),
    ),
    "groups along K": (
        [ROWS, (8, 6)],
        lambda a, b: rl.grouped_gemm(a, b, offsets=ints(a, 3, 8), activation="sigmoid"),
        lambda a, b: torch.stack([a[:, :3] @ b[:3], a[:, 3:] @ b[3:]]).sigmoid(),
    ),
    "list": (
        [ROWS, MATRIX, (8, 3)],
        lambda x, y, b: tuple(rl.grouped_gemm([x, y], [b, b], activation="tanh")),
        lambda x, y, b: ((x @ b).tanh(), (y @ b).tanh()),
    ),
    "split_k_reduce": (
        [(3, 4, 8), VECTOR],
        lambda x, b: rl.split_k_reduce(x, bias=b, activation="tanh"),
        lambda x, b: (x.sum(0) + b).tanh(),
    ),
    "conv2d": (
        [IMAGE, FILTER, (3,)],
        lambda x, w, b: rl.conv2d(x, w, b, 2, 1, activation="tanh"),
        lambda x, w, b: F.conv2d(x, w, b, 2, 1).tanh(),
    ),
}


def spread(x):
    return (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def flat(results):
    results = [results] if isinstance(results, torch.Tensor) else results
    return torch.cat([x.reshape(-1) if isinstance(x, torch.Tensor) else flat(x) for x in results])


@pytest.fixture(params=CASES)
def agrees(request, device, monkeypatch):
    """Asserts that `use(function, *arrays)` is the same for the op and for its plain form."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    shapes, ours, plain = CASES[request.param]
    arrays = [0.7 * torch.randn(shape, device=device) for shape in shapes]
    ours(*arrays)  # a warm call must not hide anything

    def check(use):
        got = flat(use(lambda *xs: flat(ours(*xs)), *(x.clone() for x in arrays)))
        expected = flat(use(lambda *xs: flat(plain(*xs)), *(x.double() for x in arrays)))
        torch.testing.assert_close(
            got.double(), expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item()
        )

    return check


def along_a_ramp(y):
    return (y * ramp(y, len(y)).sin()).sum()


@pytest.mark.long
def test_second_and_third_derivatives_are_right_whichever_arrays_are_frozen(agrees):
    def derivatives(function, *arrays):
        found = []
        for chosen in [range(len(arrays)), *([at] for at in range(len(arrays)))]:
            given = [x.detach().requires_grad_(at in chosen) for at, x in enumerate(arrays)]
            leaves = [x for x in given if x.requires_grad]
            # The first gradient to arrive is constant, and the later ones are not.
            total = along_a_ramp(function(*given))
            for _ in range(3):
                total = total + sum(x.pow(4).sum() for x in leaves) / 100
                found += [flat(torch.autograd.grad(total, leaves, create_graph=True))]
                total = along_a_ramp(found[-1]) + found[-1].square().mean()
        return [x.detach() / x.detach().abs().max() for x in found]

    agrees(derivatives)


@pytest.mark.long
def test_a_gradient_penalty_is_right_under_checkpointing(agrees):
    def penalised(function, *arrays):
        leaves = [x.requires_grad_() for x in arrays]
        loss = checkpoint(function, *leaves, use_reentrant=False).square().sum()
        (
            loss + flat(torch.autograd.grad(loss, leaves, create_graph=True)).square().sum()
        ).backward()
        return [x.grad for x in leaves]

    agrees(penalised)


def test_a_batched_backward_is_right(agrees):
    agrees(lambda function, *xs: jacobian(function, xs, vectorize=True))
    agrees(lambda f, *xs: hessian(lambda *ys: f(*ys).square().sum(), xs, vectorize=True))


def test_torch_func_is_right(agrees):
    agrees(lambda f, *xs: torch.vmap(f)(*(torch.stack([x, -2 * x]) for x in xs)))
    agrees(lambda f, *xs: torch.func.jacrev(f, tuple(range(len(xs))))(*xs))
    agrees(lambda f, *xs: torch.func.hessian(lambda *ys: f(*ys).square().sum())(*xs))


def test_forward_mode_is_right(agrees):
    def tangent(function, *arrays):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x.requires_grad_(), x.detach().cos()) for x in arrays]
            return forward_ad.unpack_dual(function(*duals))

    agrees(tangent)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_recorded_backward_keeps_the_dtypes_under_autocast(device, dtype):
    x = torch.randn(4, 8, device=device, dtype=dtype, requires_grad=True)
    w = torch.randn(8, 8, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        y, total = rl.add_rms_norm(rl.linear(x, w, activation="silu"), x.float(), w[0])
        loss = rl.linear_cross_entropy(y, w, target(x)) + total.mean()
        plain = torch.autograd.grad(loss, (x, w), retain_graph=True)
        recorded = torch.autograd.grad(loss, (x, w), create_graph=True)
    torch.testing.assert_close(recorded, plain, rtol=0.05, atol=0.05)


def test_a_formula_refuses_what_a_launch_refuses():
    x = torch.ones(2, 4, 8)
    with pytest.raises(ValueError, match=r"rms_norm: weight\.shape"):
        torch.vmap(lambda x: rl.rms_norm(x, torch.ones(1)))(x)
    with pytest.raises(ValueError, match=r"offsets\[1\]"):
        torch.func.grad(lambda a: rl.grouped_gemm(a, x.mT, offsets=ints(a, 3, 1)).sum())(x[0])
    with pytest.raises(NotImplementedError, match="out="):
        torch.vmap(lambda x: rl.softmax(x, out=x))(x)
    losses = torch.vmap(rl.cross_entropy)(x[0], ints(x, 0, 8, -1, 7))
    assert losses.isnan().tolist() == [False, True, True, False]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["export", "strict export", "trace"])
def test_an_exported_or_traced_model_has_its_values_and_gradients(how):
    model = torch.nn.Sequential(rl.nn.Conv2d(2, 3, 1), rl.nn.RMSNorm(4), rl.nn.LayerNorm(4))
    example, x = torch.randn(IMAGE), torch.randn(IMAGE, requires_grad=True)
    if how == "trace":
        copy = torch.jit.trace(model, example)
    else:
        copy = torch.export.export(model, (example,), strict=how != "export").module()
    got, expected = (jacobian(function, x) for function in (copy, model))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.long
def test_a_vocabulary_parallel_loss_has_a_second_derivative(tmp_path):
    code = """
        import os, torch, ridgeline as rl
        from torch import distributed
        rank = int(os.fork() == 0)
        distributed.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)
        torch.manual_seed(0)
        x, w, weight, target = torch.randn(4, 8), torch.randn(7, 8), torch.rand(7), torch.arange(4)

        def penalised(w, weight, group):
            leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
            loss = rl.linear_cross_entropy(*leaves, 2 * target, weight=weight, group=group)
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

        own = slice(3, 7) if rank else slice(3)
        dx, dw = penalised(w, weight, None)
        got = penalised(w[own], weight[own], distributed.group.WORLD)
        torch.testing.assert_close(got, (dx, dw[own]))
        distributed.destroy_process_group()
        assert rank or os.wait()[1] == 0
    """
    run_python(code, STORE=(tmp_path / "store").as_uri(), GLOO_SOCKET_IFNAME="lo")


def test_a_gemm_with_a_frozen_weight_saves_no_input():
    saved, x = [], torch.randn(4, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        rl.linear(x, torch.randn(6, 8), activation="tanh")
    assert saved == [(6, 8), (4, 6)]


def exp_op(backward, **options):
    return rl.Op("exp", torch.exp, backward, **options)


def test_an_op_in_pytorchs_ops_has_a_second_derivative():
    x = torch.randn(3)
    for op in (
        exp_op(lambda ctx, dy: dy * ctx.saved[0].exp()),
        exp_op(lambda ctx, dy: dy * ctx.saved[0], save=lambda args, y: (y, y.shape, y > 0)),
    ):
        found = hessian(lambda x, op=op: op(x).sum(), x, vectorize=True)
        torch.testing.assert_close(found, x.exp().diag())


@pytest.mark.parametrize(
    "op",
    [
        exp_op(lambda ctx, dy: dy * ctx.saved[0], save=lambda args, y: (y.clone(),)),
        exp_op(lambda ctx, dy: dy * ctx.saved[0][0], save=lambda args, y: ([y],)),
        exp_op(lambda ctx, dy: dy * ctx.saved[0], save=lambda args, y: (y.item(),)),
        exp_op(torch.no_grad()(lambda ctx, dy: dy * ctx.saved[0].exp())),
        exp_op(lambda ctx, dy: dy * scale_kernel()(ctx.saved[0].exp(), 1.0)),
    ],
    ids=["intermediate", "list", "number", "no_grad", "kernel"],
)
def test_an_op_whose_second_derivative_is_unknown_says_so(op):
    torch.testing.assert_close(jacobian(op, torch.ones(1)), torch.ones(1, 1).exp())
    with pytest.raises(NotImplementedError, match="create_graph=True"):
        hessian(lambda x: op(x).sum(), torch.ones(1))


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, dy, kept: dy * kept,
        lambda x, dy, kept: dy * (x.exp() + kept) / 2,
        lambda x, dy, kept: dy * torch.from_numpy(kept.numpy()),
        lambda x, dy, kept: dy * kept.item(),
        lambda x, dy, kept: dy * torch.empty_like(dy).copy_(kept),
        lambda x, dy, kept: rl.linear(dy[None], kept[None])[0],
        lambda x, dy, kept: dy * scale_kernel()(kept, 1.0),
        lambda x, dy, kept: dy * x.detach().exp(),
        lambda x, dy, kept: dy * x.data.exp(),
        lambda x, dy, kept: dy * x.exp().item(),
        lambda x, dy, kept: dy * torch.tensor(x.exp().tolist()),
        lambda x, dy, kept: dy * torch.no_grad()(torch.exp)(x),
        lambda x, dy, kept: rl.linear(dy[None], x.exp().detach()[None])[0],
        lambda x, dy, kept: vjp(torch.exp, x.detach(), dy, create_graph=True)[1],
    ],
)
def test_an_op_that_reads_what_autograd_cannot_connect_says_so(backward):
    def exp(x):
        kept = x.detach().exp()
        return exp_op(lambda ctx, dy: backward(*ctx.saved, dy, kept))(x).sum()

    torch.testing.assert_close(jacobian(exp, torch.ones(1)), torch.ones(1).exp())
    with pytest.raises(NotImplementedError, match="exp has no second derivative"):
        hessian(exp, torch.ones(1))


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, dy: dy * x.exp() * (x.detach() > -9) * torch.tensor(1.0),
        lambda x, dy: torch.zeros_like(x.detach()).add_(dy * x.exp()) + x.new_zeros(3),
        lambda x, dy: dy * exp_op(lambda ctx, dz: dz * ctx.saved[0].exp())(x),
        lambda x, dy: rl.linear(dy * x.exp(), torch.eye(3) * 3 * rl.softmax(torch.ones(3))),
        lambda x, dy: torch.autograd.grad(x.exp(), x, dy, create_graph=True)[0],
    ],
)
def test_a_backward_may_use_masks_constants_other_ops_and_autograd(backward):
    op, x = exp_op(lambda ctx, dy: backward(*ctx.saved, dy)), torch.tensor([-1.0, 0.5, 2.0])
    torch.testing.assert_close(hessian(lambda x: op(x).sum(), x), x.exp().diag())


def test_an_op_refuses_a_tensor_whose_gradient_autograd_would_drop():
    op = rl.Op("times", lambda x, more: x * more[0], lambda ctx, dy: dy * ctx.saved[1][0])
    x, w = torch.ones(2, requires_grad=True), torch.full((2,), 3.0, requires_grad=True)
    assert torch.autograd.grad(op(x, [w.detach()]).sum(), x)[0].tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match="argument 1 holds a tensor that requires grad"):
        op(x, [w])


@pytest.mark.parametrize(
    "kind", [SimpleNamespace, make_dataclass("Held", ["w", "owner"], slots=True)]
)
def test_a_tensor_in_a_record_loses_no_gradient_and_cannot_change_unseen(kind):
    op = rl.Op("times", lambda x, held: x * held.w, lambda ctx, dy: dy * ctx.saved[1].w)
    x, w = torch.ones(2, requires_grad=True), torch.full((2,), 3.0)
    held = kind(w=w, owner=None)
    held.owner = held
    y = op(x, held).sum()
    assert torch.autograd.grad(y, x, retain_graph=True)[0].tolist() == [3, 3]
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with pytest.raises(NotImplementedError, match="argument 1 holds a tensor that requires grad"):
        op(x, kind(w=w.requires_grad_(), owner=None))


def test_a_module_argument_loses_no_gradient():
    op = rl.Op("times", lambda x, m, *_: x * m.weight, lambda ctx, dy: (dy, None, 2 * dy))
    x, layer = torch.ones(2, requires_grad=True), torch.nn.RMSNorm(2)
    with pytest.raises(NotImplementedError, match="argument 1 holds a tensor that requires grad"):
        op(x, layer)
    op(x, layer, layer.weight).sum().backward()
    assert layer.weight.grad.tolist() == [2, 2]


def times(x, held):
    return x * held["layer"].weight


def test_a_captured_parameter_loses_no_gradient():
    layer, kernel = torch.nn.RMSNorm(2, eps=0.5), scale_kernel()
    x, w = torch.ones(2, requires_grad=True), layer.weight
    held, computed = {"layer": layer}, 2 * w
    with torch.no_grad():
        kernel(w, 3.0)  # a warm launch asks a tensor for less
    for forward in (
        layer,
        w.mul,
        lambda x: x * w.t(),
        lambda x: x * w.to(x),
        lambda x: x * computed,
        lambda x: times(x, held),
        lambda x: x * kernel(w, 3.0),
        lambda x: rl.rms_norm(x, w),
        lambda x: torch.stack([x, *layer.parameters()]).sum(0),
    ):
        with pytest.raises(NotImplementedError, match=r"its forward reads a tensor of shape \[2\]"):
            rl.Op("times", forward, lambda ctx, dy: dy)(x)

    def with_autograd(x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad((leaf * leaf).sum() / 2, leaf)[0]

    for forward in (
        lambda x: x * w.detach() * layer.eps * w.shape[0] * w.data,
        lambda x: x[:].to(w).view_as(w) * (w > 0) + torch.zeros_like(w) + w.new_zeros(2),
        lambda x: rl.gemm(x[None], torch.eye(2))[0],
        with_autograd,
    ):
        assert rl.Op("times", forward, lambda ctx, dy: dy)(x).tolist() == [1, 1]


def test_nor_does_one_that_is_read_or_trained_only_later():
    held, x = {"layer": torch.nn.RMSNorm(2)}, torch.ones(2, requires_grad=True)
    op = rl.Op("times", lambda x, on: times(x, held) if on else 1 * x, lambda ctx, dy: dy)
    op(x, False)
    for change in (held["layer"].requires_grad_, lambda: held.update(layer=torch.nn.RMSNorm(2))):
        with pytest.raises(NotImplementedError, match="its forward reads"):
            op(x, True)
        held["layer"].requires_grad_(False)
        assert op(x, True).tolist() == [1, 1]
        change()
    with pytest.raises(NotImplementedError, match="its forward reads"):
        op(x, True)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_nor_does_a_plain_tensor_that_is_trained_later(is_replaced):
    held, x = [torch.ones(2)], torch.ones(2, requires_grad=True)
    op = rl.Op("scale", lambda x: x * held[0], lambda ctx, dy: dy * held[0])
    op(x)
    held[0] = (torch.ones(2) if is_replaced else held[0]).requires_grad_()
    with pytest.raises(NotImplementedError, match="its forward reads"):
        op(x)


def test_nor_does_one_that_is_read_only_after_a_warm_up():
    gate, x, steps = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    op = rl.Op("gated", lambda x: x * (gate if len(steps) > 9 else 1), lambda ctx, dy: dy)
    with pytest.raises(NotImplementedError, match="its forward reads"):
        steps += (op(x) for _ in range(300))


def test_a_kernels_own_results_do_not_have_it_watched_again():
    kernel, modes = scale_kernel(), []

    def forward(x):
        modes.append(torch._C._len_torch_function_stack())
        y = kernel(kernel(x, 2.0) + 1, 2.0)
        return y, y + torch.from_numpy(x.detach().numpy())

    op = rl.Op("twice", forward, lambda ctx, dy, dz: 4 * dy + 5 * dz)
    for _ in range(3):
        op(torch.ones(2, requires_grad=True))
    assert modes == [1, 0, 0]


@pytest.mark.long
@pytest.mark.parametrize("is_inside", [False, True])
def test_nor_under_torch_compile(is_inside):
    held, x = {"layer": torch.nn.RMSNorm(2)}, torch.ones(2, requires_grad=True)

    def run(fullgraph):
        torch.compiler.reset()
        compiled = partial(torch.compile, backend="aot_eager", fullgraph=fullgraph)
        forward = lambda x: times(x[:], held)  # noqa: E731
        op = rl.Op("times", compiled(forward) if is_inside else forward, lambda ctx, dy: dy)
        return op(x) if is_inside else compiled(lambda x: op(x))(x)

    with pytest.raises(NotImplementedError, match="its forward reads"):
        run(fullgraph=False)
    held["layer"].requires_grad_(False)
    assert run(fullgraph=True).tolist() == [1, 1]


@pytest.mark.long
@pytest.mark.parametrize("is_computed", [False, True])
def test_nor_does_a_plain_tensor_under_torch_compile(is_computed):
    def run(x, w):
        held = 2 * w if is_computed else w
        op = rl.Op("times", lambda x: x[:] * held.t(), lambda ctx, dy: dy)
        return op(x)

    x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match="its forward reads"):
        torch.compile(run, backend="aot_eager")(x, w)


@pytest.mark.parametrize("forward", [lambda x: {"y": 2 * x}, lambda x: (2 * x, [3 * x])])
def test_an_op_refuses_an_output_that_autograd_would_not_see(forward):
    with pytest.raises(NotImplementedError, match="expected a tensor or a flat tuple"):
        rl.Op("nested", forward, lambda ctx, dy, *_: 2 * dy)(torch.ones(2, requires_grad=True))


def test_an_op_of_kernels_takes_a_batched_backward_and_refuses_transforms():
    kernel, x = scale_kernel(), torch.ones(3)
    op = rl.Op("triple", lambda x: kernel(x, 3.0), lambda ctx, dy: kernel(dy.contiguous(), 3.0))
    assert torch.equal(jacobian(op, x, vectorize=True), 3 * torch.eye(3))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.jacrev(op)(x)
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
        op(forward_ad.make_dual(x, x))


@pytest.mark.long
def test_jax_has_the_second_derivative_of_a_gemm_on_a_cpu_and_refuses_that_of_a_kernel():
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.linspace(-1, 1, 8).reshape(2, 4)
        got = jax.hessian(lambda x: rl.linear(x, x, activation="tanh").sum())
        if jax.default_backend() == "cpu":
            expected = jax.hessian(lambda x: jax.numpy.tanh(x @ x.T).sum())(x)
            np.testing.assert_allclose(got(x), expected, atol=1e-5)
        for loss in (rl.rms_norm, lambda x: rl.linear_cross_entropy(x, x, jax.numpy.arange(2))):
            with pytest.raises(ValueError, match="cannot be differentiated"):
                jax.hessian(lambda x, loss=loss: loss(x).sum())(x)
