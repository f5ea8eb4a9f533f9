"""What a Kernel does with a good call, on each back end."""

import copy
import ctypes
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline import spec
from tests.support.kernels import SCALE_C, SCALE_CUDA, both_kernel, scale_kernel

n, m = spec.Var("n", "int64"), spec.Var("m", "int64")


def written(name, shape, dtype="int64", **options):
    return spec.Tensor(name, shape, dtype, access="write", **options)


def test_outputs_are_allocated_or_filled(device):
    scale, x = scale_kernel(), torch.randn(1000, device=device)
    for a in (2.0, 3, 0.5, np.float32(4)):
        assert torch.equal(scale(x, a), x * float(a))
    y = torch.empty_like(x)
    for version in (1, 2, 3):
        assert scale(x, 2.0, y) is y
        assert y._version == version
    assert torch.equal(y, 2 * x)
    assert torch.equal(scale(a=3.0, x=x), 3 * x)
    assert scale(x[:0], 2.0).shape == (0,)


def test_a_warm_call_sees_every_change_of_layout(device):
    scale, memory = scale_kernel(), torch.randn(16, device=device)
    for _ in range(2):
        assert torch.equal(scale(memory[:8], 2.0), 2 * memory[:8])
        assert torch.equal(scale(memory[1:9], 2.0), 2 * memory[1:9])
        assert torch.equal(scale(torch._neg_view(memory[:8]), 2.0), -2 * memory[:8])
        with pytest.raises(ValueError, match="strides"):
            scale(memory[::2], 2.0)
        with pytest.raises(TypeError, match="float32, got int32"):
            scale(memory[:8].int(), 2.0)


def test_numpy_arrays_of_every_sort():
    scale, x = scale_kernel(), np.arange(8, dtype=np.float32)
    read_only = np.frombuffer(x.tobytes(), np.float32)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    for array in (x, read_only, misaligned, x.astype(">f4"), x):
        y = scale(array, 2.0)
        assert type(y) is np.ndarray
        assert y.tolist() == (2 * x).tolist()
    with pytest.raises(ValueError, match=r"y: .*read-only"):
        scale(x, 2.0, read_only)
    with pytest.raises(TypeError, match="masked"):
        scale(np.ma.array(x), 2.0)


def test_dtype_variable_gives_the_source_a_type(device, dtype):
    T = spec.DType("T", ["float16", "bfloat16", "float32"])
    x, a, y = spec.Tensor("x", [n], T), spec.Var("a", T), written("y", [n], T)
    body = (
        "for (int i = 0; i < n; ++i) y[i] = rl_from_float(T, rl_to_float(x[i]) * rl_to_float(a));"
    )
    times = both_kernel("times", [x, a, y], [x, a, y, n], "const T* x, T a, T* y, int64_t n", body)
    values = torch.randn(100, device=device).to(dtype)
    assert torch.equal(times(values, 1.5), values * 1.5)
    if (device, dtype) == ("cpu", torch.bfloat16):
        result = times(np.array([1, -3], ml_dtypes.bfloat16), 1.5)
        assert (result.dtype, result.tolist()) == (ml_dtypes.bfloat16, [1.5, -4.5])


def test_every_kind_of_parameter_reaches_the_function(device):
    scalars = [
        spec.Var(name, kind)
        for name, kind in (
            ("b", "bool"),
            ("i", "int8"),
            ("u", "uint64"),
            ("d", "float64"),
            ("h", "handle"),
        )
    ]
    pointer, out = spec.DataPointer("p"), written("out", [9])
    report = both_kernel(
        "report",
        [*scalars, pointer, spec.Shape("s", [m, 4]), spec.EnvStream("env"), out],
        [*scalars, pointer, m, m * 2 - 1, out.device_id, out],
        "bool b, int8_t i, uint64_t u, double d, void* h, const int64_t* p, int64_t m, "
        "int64_t odd, int32_t device, int64_t* out",
        "int64_t all[] = {b, i, (int64_t)(u >> 60), (int64_t)(d * 4), (int64_t)h, *p, m,"
        " odd, device};"
        "for (int k = 0; k < 9; ++k) out[k] = all[k];",
    )
    pointed, result = (
        torch.tensor([77], device=device),
        torch.empty(9, dtype=torch.int64, device=device),
    )
    for shape in ((5, 4), [5, 4], torch.Size([5, 4])):
        report(True, -128, 2**64 - 1, 0.75, ctypes.c_void_p(123), pointed.data_ptr(), shape, result)
        assert result.tolist() == [1, -128, 15, 3, 123, 77, 5, 9, 0]


def test_arithmetic_rounds_as_python_does():
    out = written("out", [6])
    results = [
        n // m,
        n % m,
        spec.ceil_div(n, m),
        spec.minimum(n, m),
        spec.maximum(n, m),
        -n + 2 * m,
    ]
    names = [f"r{index}" for index in range(6)]
    prototype = ", ".join(f"int64_t {name}" for name in names) + ", int64_t* out"
    body = "".join(f"out[{index}] = {name};" for index, name in enumerate(names))
    compute = both_kernel("compute", [n, m, out], [*results, out], prototype, body)

    @given(st.integers(-(2**60), 2**60), st.integers(-1000, 1000).filter(bool))
    def check(a, b):
        got = compute(a, b, np.empty(6, np.int64)).tolist()
        assert got == [a // b, a % b, -(-a // b), min(a, b), max(a, b), -a + 2 * b]

    check()
    with pytest.raises(ValueError, match="division by zero"):
        compute(1, 0, np.empty(6, np.int64))
    with pytest.raises(ValueError, match="overflow"):
        compute(1, 2**62, np.empty(6, np.int64))


def test_update_zeroed_and_scratch(device):
    x = spec.Tensor("x", [n], "int64", access="update")
    work = spec.Tensor("work", [n], "int64", access="scratch")
    total, count = written("total", [], zeroed=True), written("count", [1])
    drain = both_kernel(
        "drain",
        [x, work, total, count],
        [x, work, total, count, n],
        "int64_t* x, int64_t* work, int64_t* total, int64_t* count, int64_t n",
        "for (int i = 0; i < n; ++i) { work[i] = x[i]; *total += work[i]; x[i] = 1; } *count = n;",
    )
    values = torch.arange(5, device=device)
    assert [t.tolist() for t in drain(values)] == [10, [5]]
    assert (values.tolist(), values._version) == ([1] * 5, 1)
    dirty = torch.tensor(99, device=device)
    assert drain(values, total=dirty)[0].item() == 5
    assert [t.tolist() for t in drain(values[:0])] == [0, [0]]


def test_an_integer_argument_may_size_an_output(device):
    like, y = spec.Tensor("like", [m], "float32"), written("y", [n * 2])
    body = "for (int i = 0; i < n; ++i) y[i] = i;"
    iota = both_kernel("iota", [like, n, y], [y, n * 2], "int64_t* y, int64_t n", body)
    for count in (2, 3, 2):
        assert iota(torch.zeros(1, device=device), count).tolist() == list(range(2 * count))


def test_an_extent_that_overflows_is_refused_before_it_is_allocated():
    x, y = spec.Tensor("x", [n], "float32"), written("y", [n * 2**62])
    with pytest.raises(rl.RidgelineError, match=r"n \* \d+: expected an integer that fits int64"):
        both_kernel("grow", [x, y], [y], "int64_t* y", "")(torch.zeros(2))


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_allocated_outputs_honour_strides_and_alignment(framework):
    ld = spec.Var("ld", "int64", divisibility=8)
    x = spec.Tensor("x", [m, n], "float32")
    y = written("y", [m, n], "float32", strides=[1, ld], data_alignment=1024)
    transpose = both_kernel(
        "transpose",
        [x, y],
        [x, y, m, n, ld],
        "const float* x, float* y, int64_t m, int64_t n, int64_t ld",
        "for (int i = 0; i < m * n; ++i) y[i / n + i % n * ld] = x[i];",
    )
    values = torch.randn(3, 5)
    result = torch.as_tensor(transpose(values if framework == "torch" else values.numpy()))
    assert torch.equal(result, values)
    assert (result.stride(), result.data_ptr() % 1024) == ((1, 8), 0)


def test_packed_fp4_kernel_sees_float4_counts(device):
    k, ld = spec.Var("k", "int32", divisibility=8), spec.Var("ld", "int32")
    a = spec.packed_fp4(spec.Tensor("a", [m, k], "float4_e2m1fn", strides=[ld, 1]))
    y = written("y", [k])
    sizes = both_kernel(
        "sizes", [a, y], [k, ld, y], "int k, int ld, int64_t* y", "y[0] = k; y[1] = ld;"
    )
    pairs = torch.zeros(3, 10, dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    result = sizes(pairs[:, :4])
    assert (len(result), result[:2].tolist()) == (8, [8, 20])
    with pytest.raises(ValueError, match=r"a.shape\[1\]: expected a multiple of 4, got 6"):
        sizes(pairs[:, :6])


def test_constants_stay_values(device):
    text = '"; } int injected; /* ??/ \\ \n é \udc80'
    y = written("y", [4], "float64")
    body = "y[0] = 1 - N; y[1] = HALF; y[2] = sizeof(TEXT); y[3] = FLAG;"
    constants = {"N": -3, "HALF": 0.5, "TEXT": text, "FLAG": True}
    show = both_kernel("show", [y], [y], "double* y", body, constants=constants)
    result = show(torch.empty(4, dtype=torch.float64, device=device))
    assert result.tolist() == [4, 0.5, len(os.fsencode(text)) + 1, 1]


@pytest.mark.parametrize("name", ["v.h", "my folder/é-2.h"])
def test_a_constant_may_name_a_header(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('#define FACTOR 3\ntypedef char fits[sizeof("é") == 3 ? 1 : -1];')
    y = written("y", [1], "float64")
    source = "\n#include H\ny[0] = FACTOR;"
    options = {"constants": {"H": name}, "include_dirs": [tmp_path]}
    kernel = both_kernel("show", [y], [y], "double* y", source, **options)
    assert kernel(torch.empty(1, dtype=torch.float64)).item() == 3
    assert kernel.compile("sm_80")["registers"] > 0


def test_sources_as_editors_save_them(tmp_path):
    folder = tmp_path / "my kernels é"
    folder.mkdir()

    def saved(name, text):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        return folder / name

    factor = saved("factor.h", "// é\n#define FACTOR 3\n")
    header = '#include "factor.h"\n'
    scale = scale_kernel(
        cuda=saved("Scale.CU", header + SCALE_CUDA.replace("a * x", "FACTOR * a * x")),
        cpu=saved("Scale.C", header + SCALE_C.replace("a * x", "FACTOR * a * x")),
    )
    assert scale(torch.ones(2), 2.0).tolist() == [6, 6]
    with pytest.raises(rl.CompileError, match="byte order mark"):
        scale.compile("sm_80")
    factor.write_bytes(factor.read_bytes()[3:])
    assert scale.compile("sm_80")["registers"] > 0
    with pytest.raises(ValueError, match=r"missing\.c is not a readable"):
        scale_kernel(cpu=folder / "missing.c")


def test_kernels_copy_and_pickle():
    scale = scale_kernel()
    for twin in (copy.deepcopy(scale), pickle.loads(pickle.dumps(scale))):
        assert twin(torch.ones(2), 2.0).tolist() == [2, 2]


def test_first_call_from_many_new_threads(device):
    scale = scale_kernel(constants={"UNIQUE": 1})
    x = torch.randn(1000, device=device)
    outputs = [torch.empty_like(x) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda a: scale(x, float(a), outputs[a]), range(8)))
    for a, y in enumerate(outputs):
        assert torch.equal(y, a * x)


def test_a_copy_is_the_kernel_as_it_was_declared():
    constants = {"FACTOR": 2}
    scale = scale_kernel(cpu=SCALE_C.replace("a * x", "FACTOR * x"), constants=constants)
    constants["FACTOR"] = 3
    assert copy.deepcopy(scale)(torch.ones(1), 0.0).item() == 2


def test_a_plan_keeps_no_value_of_an_earlier_call():
    h, f, out = spec.Var("h", "handle"), spec.Var("f", "float32"), written("out", [2], "float32")
    body = "out[0] = (float)(int64_t)h; out[1] = 1 / f;"
    show = both_kernel("show", [out, h, f], [out, h, f], "float* out, void* h, float f", body)
    result, address = np.zeros(2, np.float32), ctypes.c_void_p(64)
    assert show(result, address, np.float32(0.0)).tolist() == [64, np.inf]
    address.value = 128
    assert show(result, ctypes.c_void_p(64), np.float32(-0.0)).tolist() == [64, -np.inf]
