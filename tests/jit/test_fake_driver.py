"""What needs two GPUs, an older GPU or a failing driver, against a stand-in for libcuda."""

import subprocess
import textwrap
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from ridgeline.jit import cc, loading
from tests.support.processes import run_python

PRELUDE = """
import ctypes, os, sys
sys.modules["torch"] = sys.modules["ml_dtypes"] = None
import numpy, ridgeline as rl
from ridgeline import spec
from ridgeline.system import Device, cuda

def seen(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name).value

def launcher(**options):
    x = spec.Tensor("x", [1], "float32")
    launch = rl.Cuda("__global__ void f() {}", grid=2, block=1, **options)
    kernel = rl.Kernel("f", [x], [], cuda=launch)
    return kernel.code._load(Device("cuda", 1), {}, None)

def on_gpu(ordinal):
    import tvm_ffi
    capsule = numpy.zeros(1, "float32").__dlpack__()
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int * 2).from_address(tensor + 8)[:] = 2, ordinal
    return tvm_ffi.from_dlpack(capsule)

def error_of(call):
    try:
        call()
    except rl.RidgelineError as error:
        return str(error)
"""


@pytest.fixture(scope="module")
def with_fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_driver.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*cc.command(), *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    return lambda code, **variables: run_python(
        PRELUDE + textwrap.dedent(code), **{"LD_LIBRARY_PATH": folder, **variables}
    ).splitlines()


def test_the_tensors_device_is_current_for_the_launch_only(with_fake_driver):
    lines = with_fake_driver("""
        launch, current = launcher(pdl=True, cluster=2), ctypes.c_long()
        driver = ctypes.CDLL("libcuda.so.1")
        def show(ordinal):
            error = error_of(lambda: launch(on_gpu(ordinal)))
            driver.cuCtxGetCurrent(ctypes.byref(current))
            print(seen("launch_context"), current.value, seen("launch_attributes"), error)
        show(1)
        driver.cuCtxPushCurrent_v2(100)
        show(1)
        show(0)
        os.environ["FAKE_LAUNCH_STATUS"] = "701"
        show(1)
    """)
    assert lines[:3] == ["101 0 2 None", "101 100 2 None", "100 100 2 None"]
    assert lines[3].startswith("101 100 2 f(x: ")
    assert lines[3].endswith("failed to launch the kernel: fake failure (error 701)")


def test_a_gpu_before_hopper_drops_pdl_and_refuses_clusters(with_fake_driver):
    code = """
        launcher(pdl=True)(on_gpu(1))
        print(seen("launch_attributes"))
        print(error_of(lambda: launcher(cluster=2)))
    """
    attributes, error = with_fake_driver(code, FAKE_MAJOR=8)
    assert attributes == "0"
    assert "clusters need sm_90 or later, and Fake GPU is sm_80" in error


EVERY_WAY_IN = """
    x = numpy.ones(2, "float32")
    for call in (
        launcher,
        lambda: rl.softmax(x, device="cuda"),
        lambda: rl.DeviceArray.from_numpy(x),
        lambda: rl.DeviceArray(4096, 2, "float32"),
        lambda: rl.MemoryPool("cuda:0"),
    ):
        print(error_of(call))
    print(rl.softmax(x))
"""


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"FAKE_VERSION": 11080}, "install driver 525"),
        ({"FAKE_INIT_STATUS": 100}, "Check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        ({"LD_LIBRARY_PATH": None}, "no NVIDIA driver was found"),
    ],
)
def test_with_no_usable_driver_only_the_cpu_works(with_fake_driver, variables, advice, tmp_path):
    if "LD_LIBRARY_PATH" in variables:  # a file that does not load hides a real driver too
        (tmp_path / "libcuda.so.1").touch()
        variables = {"LD_LIBRARY_PATH": tmp_path}
    *errors, on_cpu = with_fake_driver(EVERY_WAY_IN, **variables)
    assert [advice in error for error in errors] == [True] * 5
    assert on_cpu == "[0.5 0.5]"


def test_too_old_a_gpu(with_fake_driver):
    [error] = with_fake_driver("print(error_of(launcher))", FAKE_MAJOR=7)
    assert "sm_80 (Ampere) or later" in error


@pytest.mark.parametrize(
    ("gpu", "known", "ptx"),
    [(120, (80, 90), 90), (107, (90, 100, 101), 100), (90, (80, 90), 0)],
)
def test_a_gpu_that_nvrtc_does_not_know_runs_from_ptx(with_fake_driver, gpu, known, ptx):
    code = f"""
        from ridgeline.cli import doctor
        from ridgeline.jit import nvrtc
        older = nvrtc.library()._replace(capabilities={known})
        nvrtc.library = lambda: older
        launcher()(on_gpu(1))
        print(seen("ptx_capability"), seen("launch_context"))
        print(doctor._gpus())
    """
    loaded, told = with_fake_driver(code, FAKE_MAJOR=gpu // 10, FAKE_MINOR=gpu % 10)
    assert loaded == f"{ptx} 101"
    assert (f"from PTX for compute_{ptx}" in told) == bool(ptx)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "[132, 66, 30, 15] 8 0"),  # what the cost model was fitted with
        ({"FAKE_SMS": 78, "FAKE_GROUP": 10}, "[78, 35, 14, 7] 8 7"),
        ({"FAKE_SMS": 12, "FAKE_GROUP": 6}, "[12, 6, 2, 0] 4 7"),
        ({"FAKE_SMS": 114, "FAKE_CLUSTER_STATUS": 999}, "[114, 57, 25, 12] 8 1"),
        ({"FAKE_SMS": 108, "FAKE_MAJOR": 8}, "[108, 54, 24, 12] 1 0"),
    ],
)
def test_the_driver_says_which_clusters_fit(with_fake_driver, variables, expected):
    code = """
        gpu, current = cuda.gpu(1), ctypes.c_long()
        counts = [gpu.resident_clusters(size) for size in (1, 2, 4, 8)]
        print(counts, gpu.largest_cluster, seen("cluster_queries"))
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(current))
        print(current.value)
    """
    assert with_fake_driver(code, **variables) == [expected, "0"]


@pytest.mark.gpu
def test_so_does_a_real_one():
    code = """
        from ridgeline.system import clusters, cuda
        gpu = cuda.gpu(0)
        if gpu.has_clusters:
            counts = clusters.resident(cuda.library(), 0, gpu.block_shared_bytes)
            assert [*counts] == [*clusters.SIZES], counts
            assert all(size * n <= gpu.multiprocessors for size, n in counts.items()), counts
    """
    run_python(code)


@pytest.mark.parametrize(("version", "size"), [(12000, "4096"), (12010, "32764")])
def test_the_room_for_arguments_follows_the_driver(with_fake_driver, version, size):
    code = "print(cuda.gpu(0).argument_bytes)"
    assert with_fake_driver(code, FAKE_VERSION=version) == [size]


def test_geometries_share_one_loaded_cubin(with_fake_driver):
    code = """
        print(launcher(shared_memory=16) != launcher(shared_memory=32), seen("loads"))
    """
    assert with_fake_driver(code) == ["True 1"]


def test_a_fork_after_cuda_started_is_told_to_spawn(with_fake_driver):
    lines = with_fake_driver("""
        launch = launcher()
        if not os.fork():
            print(error_of(lambda: launch(on_gpu(1))))
            print(error_of(lambda: cuda.gpu(0)), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert [line.endswith('"spawn" method') for line in lines] == [True, True]


def test_doctor_notices_a_driver_older_than_nvrtc(with_fake_driver):
    code = """
        from ridgeline.cli.doctor import doctor
        from ridgeline.jit import nvrtc
        newer = nvrtc.library()._replace(version=(13, 0))
        nvrtc.library = lambda: newer
        doctor()
    """
    output = "\n".join(with_fake_driver(code, FAKE_VERSION=12040))
    assert "runs CUDA 12.4, and NVRTC is 13.0: update the driver" in output
    assert "CUDA kernels cannot run here" in output


def test_our_declarations_match_the_toolkits():
    folder = find_nvidia_header_directory("cudart")
    if not (folder and Path(folder, "cuda.h").is_file()):
        pytest.skip("no cuda.h")
    unit = cc.unit_of(loading.launcher_source(""))
    includes = [f"-I{path}" for path in (*unit.include_folders, folder)]
    source = Path(__file__).with_name("driver_declarations.c")
    subprocess.run([*cc.command(), "-fsyntax-only", *includes, source], check=True)
