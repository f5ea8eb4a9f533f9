"""What a GPU would run, with none at hand: the folded views, the configs and the compiled code."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline import GemmConfig as Config
from ridgeline import math as m
from ridgeline.arrays import routine
from ridgeline.arrays.plan import Array, Copy, Launch
from ridgeline.arrays.resizing import with_arrays
from ridgeline.blocks import mlp
from ridgeline.jit import build, loading
from ridgeline.ops.matmul.dtypes import Math
from ridgeline.ops.matmul.planning import heuristics
from ridgeline.ops.matmul.planning.cost_model import Workload
from ridgeline.ops.matmul.planning.traits import OperandTraits, traits_of
from ridgeline.ops.matmul.routines import gemm as gemm_routines
from ridgeline.ops.matmul.shapes import Groups
from ridgeline.system import Device, cuda
from tests.support.blocks import layer
from tests.support.gemm import coarse, draw, whole

GPUS = {
    capability: cuda.Gpu("stand-in", capability, multiprocessors, 2**25, kilobytes * 1024)
    for capability, multiprocessors, kilobytes in (
        (80, 108, 163),
        (86, 84, 99),
        (89, 128, 99),
        (90, 132, 227),
        (100, 148, 227),
        (120, 170, 99),
    )
}


def plans_of(call, capability=90):
    """Runs `call` on the CPU, and plans each of its routines for a GPU as well."""
    plans, real = [], routine.Routine.plan

    def plan_twice(self, described):
        moved = [
            replace(x, device=Device("cuda", 0)) if isinstance(x, Array) else x for x in described
        ]
        plans.append(real(self, moved))
        return real(self, described)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "gpu", lambda ordinal: GPUS[capability])
        patch.setattr(routine.Routine, "plan", plan_twice)
        routine.forget_plans()
        call()
    return plans


def launches(plans):
    return [step for plan in plans for step in plan.steps if isinstance(step, Launch)]


def check_compiles(call, capability=90, spill_bytes=0):
    steps = launches(plans_of(call, capability))
    assert steps
    for step in steps:
        code, dtypes = step.load.func.__self__, step.load.args[1]
        found = build.build(code.unit(GPUS[capability].architecture, dtypes)).resources
        assert found["registers"] > 0
        assert "serialized" not in found
        assert max(found["spill_bytes"], found["stack_bytes"]) <= spill_bytes, code._constants
    return code, dtypes


@pytest.mark.long
@pytest.mark.parametrize(("activation", "kind"), [("silu", "plain"), ("gelu_tanh", "transposed")])
def test_the_fused_mlp_neither_spills_nor_serializes(monkeypatch, activation, kind):
    monkeypatch.setattr(mlp, "pays_to_fuse", lambda *_: True)
    x = draw(256, 256).requires_grad_()
    part = layer(kind, 256, 256, x.detach())
    check_compiles(lambda: mlp.gated_mlp(x, activation, (part, part), part).backward(x))


def swiglu(gate, up):
    return m.silu(gate) * up


@pytest.mark.long
@pytest.mark.parametrize(
    "config",
    [
        *heuristics.MENU,
        *heuristics.SWAPPED_MENU[::2],
        *heuristics.DENSE_MENU[::2],
        *heuristics.SMALL_MENU[::3],
        *heuristics.thin_configs(1, True),
    ],
    ids=lambda x: str([*vars(x).values()]),
)
def test_the_menu_neither_spills_nor_serializes(config):
    a, bias = draw(256, 256), draw(256)
    check_compiles(lambda: rl.linear(a, a, bias, activation="silu", config=config))


@pytest.mark.long
@pytest.mark.parametrize(
    "call",
    [
        lambda a, big: rl.gemm(a.T.half(), a.half(), a, config=big),
        lambda a, big: rl.linear(a, (a, a), epilogue=swiglu, config=big),
        lambda a, big: rl.linear(a, a[1:], out_dtype=torch.float32, config=big),
        lambda a, big: rl.linear(
            a, a, epilogue=lambda x: (x.max(-1), x.sum(0), x.mean()), config=big
        ),
        lambda a, _: rl.linear(a[:4], (a, a), epilogue=swiglu),
        lambda a, _: rl.gemm(a[:, 1:], a[1:], config=Config(split_k=2)),
        lambda a, _: rl.gemm(a, a, config=Config(split_k=2, split_mode="parallel")),
        lambda a, _: rl.gemm(a, a, config=Config(split_k=2, split_mode="cluster", tile_m=64)),
        lambda a, _: rl.linear(a.requires_grad_(), (a, a), epilogue=swiglu).backward(a.detach()),
        lambda a, _: rl.linear(a, a, a[0].requires_grad_(), activation="gelu").backward(a),
    ],
)
def test_each_path_on_hopper(call):
    code, dtypes = check_compiles(lambda: call(draw(256, 256), heuristics.MENU[0]))
    assert build.build(
        build.unit_of(loading.launcher_source(code.launcher(GPUS[90], dtypes).source))
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "kind"),
    [("H100 PCIe", Math.WIDENED), ("H800", Math.FLOAT32), ("H20", Math.FLOAT32)],
)
def test_exact_float32_is_widened_only_where_doubles_are_fast(monkeypatch, name, kind):
    monkeypatch.setitem(GPUS, 90, replace(GPUS[90], name=f"NVIDIA {name}"))
    a, big = draw(256, 256).float(), Config(kind="portable")
    code, _ = check_compiles(lambda: rl.linear(a, a, a[0], activation="gelu", config=big))
    assert code._constants["A_MATH"] == kind


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_the_portable_path_on_each_architecture(capability):
    a, big = draw(256, 1024), Config(kind="portable")
    check_compiles(lambda: rl.linear(a, (a, a), epilogue=swiglu, config=big), capability)
    check_compiles(
        lambda: rl.gemm(a[:, :256].T, a[:, 1:], activation="relu", split_k=2), capability
    )
    with pytest.raises(ValueError, match="needs sm_90"):
        plans_of(lambda: rl.linear(a, a, config=Config()), capability)


NAMED_CALLS = {
    "linear": lambda x, **options: rl.linear(x[0, 0], x[0, 0], **options),
    "grouped_gemm": lambda x, **options: rl.grouped_gemm([x[0, 0]], [x[0, 0]], **options)[0],
    "conv2d": lambda x, **options: rl.conv2d(x, x, **options),
}


@pytest.mark.parametrize("op", NAMED_CALLS)
def test_a_refusal_names_the_op_that_was_called(op, monkeypatch):
    call = partial(NAMED_CALLS[op], draw(8, 8, 8, 8))
    with pytest.raises(ValueError, match=f"^{op}: config: it needs .* shared memory"):
        call(config=Config(stages=9))
    with pytest.raises(ValueError, match=f"^{op}: config: a cooperative kernel needs sm_90"):
        plans_of(partial(call, config=Config()), 80)
    monkeypatch.setattr("ridgeline.ops.matmul.planning.launches._MOST_TILES", 0)
    with pytest.raises(ValueError, match=f"^{op}: expected at most 0 tiles"):
        plans_of(call)


@pytest.mark.parametrize("op", NAMED_CALLS)
def test_so_would_one_in_its_backward(op, monkeypatch):
    y, titles = NAMED_CALLS[op](draw(8, 8, 8, 8).requires_grad_(), activation="silu"), set()
    monkeypatch.setattr(routine, "OBSERVERS", [lambda owner, *_: titles.add(owner.title)])
    routine.forget_plans()
    y.sum().backward()
    assert titles - {"conv2d_dgrad", "conv2d_wgrad"} == {f"{op}_backward"}


def by_integers(acc, rows, columns, width):
    return acc * (abs(rows - columns) < width)


def family(name):
    """One call of each further kind of kernel."""
    a, weights, index = draw(256, 256), draw(2, 256, 256), torch.randperm(256)
    offsets, small = torch.tensor([100, 256]), a.to(torch.float8_e4m3fn)
    scales = {"scale_a": torch.ones(256, 2), "scale_b": torch.ones(2, 2)}
    return {
        "float8": lambda: rl.linear(small, small, scale_a=a[0].float(), out_dtype=a.dtype),
        "blocks": lambda: rl.linear(
            small, a.to(torch.float8_e5m2), **scales, out_dtype=small.dtype
        ),
        "int8": lambda: rl.linear(a.to(torch.int8), a.to(torch.int8), out_dtype=torch.int32),
        "tf32": lambda: rl.gemm(a.float(), a.float(), precision="tf32"),
        "3xtf32": lambda: rl.linear(a.float(), a.float(), precision="3xtf32"),
        "float32": lambda: rl.linear(a.float(), a.float()),
        "float64": lambda: rl.linear(a.double(), a.double(), epilogue=lambda x: (x, x.max(0))),
        "experts": lambda: rl.grouped_gemm(
            a, (weights, weights), offsets=offsets, gather_a=index, epilogue=swiglu
        ),
        "training": lambda: rl.grouped_gemm(
            a.requires_grad_(),
            weights.requires_grad_(),
            offsets=offsets,
            gather_a=index,
            scatter=index,
        ).backward(a.detach()),
        "list": lambda: rl.grouped_gemm([a, a[:8]], a),
        "long int8": lambda: rl.linear(*[whole(8, 2**17)] * 2, out_dtype="bfloat16"),
        "int32 partials": lambda: rl.split_k_reduce(weights.int()),
        "integers": lambda: rl.linear(
            a, a, epilogue=by_integers, args=(index[:, None], index, 2**40)
        ),
        "partials": lambda: rl.split_k_reduce(weights),
    }[name]


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "name"),
    [
        *((90, name) for name in ("float8", "blocks", "int8", "tf32", "3xtf32", "float32")),
        *((90, name) for name in ("float64", "experts", "training", "list", "partials")),
        *((80, name) for name in ("int8", "tf32", "float64", "training", "integers")),
        *((90, name) for name in ("long int8", "int32 partials", "integers")),
        *((capability, "blocks") for capability in (89, 100, 120)),
    ],
)
def test_each_type_and_kind_of_group(capability, name, monkeypatch):
    best = heuristics.best
    monkeypatch.setattr(
        heuristics, "best", lambda x, *rest: best(x._replace(m=8192, n=8192, k=8192), *rest)
    )
    check_compiles(family(name), capability)


@pytest.mark.parametrize("config", [None, heuristics.MENU[0], Config(kind="portable")])
def test_a_long_sum_of_int8_is_finished_in_float64(config):
    a = whole(8, 2**18)
    gemm, total = launches(plans_of(lambda: rl.linear(a, a, alpha=0.5, config=config)))
    assert gemm.args[0][5] >= 3  # parts of K
    assert total.load.func.__self__._constants["A_MATH"] is Math.FLOAT64


def test_float8_needs_sm_89():
    with pytest.raises(NotImplementedError, match=r"float8_e4m3fn needs sm_89 .* is sm_86"):
        plans_of(family("float8"), 86)


@pytest.mark.parametrize("name", ["float8", "blocks", "int8", "list", "partials"])
def test_these_are_one_launch(name):
    assert len(launches(plans_of(family(name)))) == 1


def test_a_scatter_is_checked_by_one_more_launch(compiled):
    a, index = draw(64, 64), torch.randperm(64)
    for function in (rl.gemm, compiled(rl.gemm, backend="aot_eager")):
        for out in (None, a.clone()):
            assert len(launches(plans_of(partial(function, a, a, scatter=index, out=out)))) == 2


def test_a_layer_of_experts_is_one_launch_and_no_copy():
    x, weight, index = draw(64, 64), draw(4, 256, 64).mT, torch.arange(128) // 2
    options = {"offsets": torch.tensor([0, 9, 70, 128]), "gather_a": index, "epilogue": swiglu}
    (plan,) = plans_of(lambda: rl.grouped_gemm(x, weight.chunk(2, -1), **options))
    assert [type(step).__name__ for step in plan.steps] == ["Allocate", "Launch"]


def test_serialized_wgmma_is_noticed():
    source = """__global__ void f(float* y) {
      float sum[4] = {};
      uint64_t place = y[1];
      for (int step = 0; step < y[0]; ++step) {
        asm volatile("wgmma.fence.sync.aligned;");
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4,"
                     "1, 1, 1, 0, 0; wgmma.commit_group.sync.aligned;"
                     : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "l"(place));
        printf("a call, before the wait");
        asm volatile("wgmma.wait_group.sync.aligned 0;");
      }
      y[0] = sum[0] + sum[1] + sum[2] + sum[3];
    }"""
    y = rl.spec.Tensor("y", [8], "float32", access="write")
    kernel = rl.Kernel("f", [y], cuda=rl.Cuda(source, grid=1, block=128))
    assert kernel.compile("sm_90a")["serialized"]


EXTENTS = st.one_of(st.integers(1, 300), st.integers(1, 2**17))
SIDES = st.sampled_from([OperandTraits(), OperandTraits(transposed=True)])
ALIGNMENTS = st.tuples(*[st.sampled_from([16, 32, 64, 128])] * 2)
PLAIN = {"alignments": ALIGNMENTS, "groups": st.just(Groups.NONE), "can_swap": st.just(True)}
SCALES = st.sampled_from([0, 1, 128])


@pytest.mark.parametrize("capability", GPUS)
@given(
    workload=st.builds(
        Workload, st.integers(1, 3), EXTENTS, EXTENTS, EXTENTS, SIDES, SIDES, **PLAIN
    ),
    gated=st.sampled_from([None, "a", "b"]),
    matrices=st.integers(1, 4),
    split_k=st.sampled_from([None, None, 1, 3, 40]),
)
def test_every_problem_gets_a_config_that_fits(capability, workload, gated, matrices, split_k):
    sides = {gated: getattr(workload, gated)._replace(sources=2)} if gated else {}
    workload, gpu = workload._replace(matrices=matrices, **sides), GPUS[capability]
    config = heuristics.best(workload, gpu, split_k, False)
    sides = (workload.b, workload.a) if config.swap else (workload.a, workload.b)
    assert traits_of(config, *sides, gpu.block_shared_bytes).stages >= 3
    assert (config.kind == "portable") == (capability != 90)
    assert config.split_k == (split_k or config.split_k)


@pytest.mark.parametrize("capability", [89, 90])
@given(
    workload=st.builds(
        Workload,
        st.integers(1, 300),
        EXTENTS,
        EXTENTS,
        EXTENTS,
        SIDES,
        SIDES,
        st.integers(1, 30),
        st.integers(1, 4),
        ALIGNMENTS,
    ),
    kind=st.sampled_from(Math),
    a=st.builds(OperandTraits, st.just(1), st.just(False), scales=SCALES),
    b=st.builds(OperandTraits, st.integers(1, 2), st.just(False), scales=SCALES),
)
def test_so_does_every_type_and_kind_of_group(capability, workload, kind, a, b):
    a, b = (side._replace(math=kind, scales=side.scales * kind.is_float8) for side in (a, b))
    workload, gpu, groups = workload._replace(a=a, b=b), GPUS[capability], workload.groups
    config = heuristics.best(workload, gpu, None, False)
    sides = (workload.b, workload.a) if config.swap else (workload.a, workload.b)
    assert traits_of(config, *sides, gpu.block_shared_bytes, groups).stages >= 3
    assert (config.kind != "portable") == (capability == 90 and kind.has_wgmma)
    assert workload.can_swap or not config.swap


@given(data=st.data())
def test_folded_views_hold_the_same_elements(data):
    """Multiplies the problem's own views, with the strides that a kernel would follow."""
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3))

    def operand(*last):
        shape = [data.draw(st.sampled_from([extent, extent, 1])) for extent in batch] + [*last]
        shape = shape[data.draw(st.integers(0, len(batch))) :]
        order = data.draw(st.sampled_from([range(len(shape)), [*reversed(range(len(shape)))]]))
        return coarse(*(shape[axis] for axis in order)).permute(*order)

    rows = data.draw(st.integers(1, 3))
    a, b, problems = operand(rows, 4), operand(4, 5), []
    c = coarse(*(a @ b).shape[-2:])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm_routines, "launch", lambda plan, given, *_: problems.extend(given))
        (plan,) = plans_of(lambda: rl.gemm(a, b, c))
    (problem,), arrays = problems, {0: a, 1: b, 3: c}
    for step in plan.steps:
        if isinstance(step, Copy) and step.source.slot in arrays:
            arrays[step.target.slot] = (
                arrays[step.source.slot].expand(step.target.shape).contiguous()
            )
    left, right, addend = (
        arrays[x.array.slot].as_strided(x.shape, x.strides)
        for x in (*problem.operand_matrices, problem.inputs[1])
    )
    assert math.prod(problem.shape) == (a @ b).numel()
    assert torch.equal((left @ right.mT + addend).flatten(), (a @ b + c).flatten())


def test_a_linear_over_any_rank_is_one_launch_and_no_copy():
    for x in (draw(2, 3, 5, 64), draw(7, 1, 64), draw(2, 5, 3, 64).transpose(1, 2)):
        (plan,) = plans_of(lambda x=x: rl.linear(x, draw(32, 64), draw(32)))
        assert [type(step).__name__ for step in plan.steps] == ["Allocate", "Launch"]


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("width", [1000, 4096])
def test_a_pack_would_hold_the_kernels_of_every_batch_size(capability, width, monkeypatch):
    calls, on = [], Device("cuda", 0)
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: GPUS[capability])
    monkeypatch.setattr(routine, "OBSERVERS", [lambda *call: calls.append(call[:2])])

    def step(rows):
        calls.clear()
        shapes = (rows, 2048), (width, 2048), (width,), (rows, width)
        x, weight, bias, c = (torch.empty(s, device="meta").half().requires_grad_() for s in shapes)
        rl.linear(x, weight, bias, c=c, activation="relu").backward(c.detach())
        return [(owner, with_arrays(args, device=on, aligned=True)) for owner, args in calls]

    def kernels(owner, args, device):
        with suppress(ValueError):
            return {step.load.func for step in launches([owner.plan_on(device, args)])}
        return set()

    listed = [(owner, call) for owner, args in step(5) for call in (args, *owner.resized(*args))]
    packed = set().union(*(kernels(owner, call, on) for owner, call in listed))
    for rows in (*range(1, 70), *range(70, 20000, 331)):
        for owner, args in step(rows):
            assert set() < kernels(owner, args, None) <= packed, (rows, args)


@pytest.mark.gpu
def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    a, b, bias = (coarse(*shape).half() for shape in ((70, 33), (33, 40), (40,)))
    with cupy.cuda.Stream(non_blocking=True):
        x, y, z = (cupy.asarray(tensor.numpy()) for tensor in (a, b, bias))
        result = rl.gemm(x, y, bias=z, epilogue=lambda acc: m.gelu(acc.max(-1))).get()
    torch.testing.assert_close(
        torch.tensor(result), m.gelu((a.float() @ b.float() + bias).amax(-1))
    )
