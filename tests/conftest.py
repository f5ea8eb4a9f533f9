import itertools
import os
import shutil
import sys
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from ridgeline import cli
from ridgeline.arrays.routine import forget_plans

pytest_plugins = ["tests.support.hub_fixtures"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Parallel workers share it. It starts empty, unless RIDGELINE_TEST_CACHE names one to keep."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("RIDGELINE_CACHE", os.getenv("RIDGELINE_TEST_CACHE") or str(root / "cache"))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=lambda d: str(d)[6:])
def dtype(request):
    return request.param


@pytest.fixture(
    params=["cpu", *(pytest.param(p, marks=pytest.mark.gpu) for p in ("cuda", "portable"))]
)
def where(request, monkeypatch):
    """A device. A GPU comes twice, once with the portable GEMM kernels forced."""
    if request.param == "portable":
        monkeypatch.setenv("RIDGELINE_PORTABLE", "1")
    forget_plans()
    yield request.param.replace("portable", "cuda")
    forget_plans()


@pytest.fixture
def ridgeline(monkeypatch, capsys):
    """Runs the command. Returns its output, or with `fails` its one-line message."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["ridgeline", *map(str, arguments)])
        monkeypatch.setattr("warnings.formatwarning", None)
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert bool(ended.value.code) == fails, ended.value.code
        output = capsys.readouterr().out
        return ended.value.code if fails and isinstance(ended.value.code, str) else output

    return run


@pytest.fixture
def compiled():
    """torch.compile, with nothing left over from other tests."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, fullgraph=True, **options)


@pytest.fixture
def busy_importer(monkeypatch):
    """Another thread, which keeps adding to sys.modules."""
    is_done = threading.Event()

    def keep_importing():
        for number in itertools.count():
            monkeypatch.setitem(sys.modules, f"_imported_{number}", itertools)
            if is_done.wait(0.002):
                return

    thread = threading.Thread(target=keep_importing)
    thread.start()
    yield
    is_done.set()
    thread.join()


@pytest.fixture(autouse=True)
def _no_inductor_where_it_cannot_build(monkeypatch):
    """Unlike Ridgeline, it needs a C++ compiler and a path with no spaces. Trace without it."""
    if not shutil.which(os.environ.get("CXX", "g++")) or " " in torch.__file__:
        real = torch.compile

        def compile_without_inductor(function, backend="inductor", mode=None, **options):
            return real(
                function, backend="aot_eager" if backend == "inductor" else backend, **options
            )

        monkeypatch.setattr(torch, "compile", compile_without_inductor)


@pytest.fixture(autouse=True)
def _give_back_gpu_memory():
    """Parallel workers share one GPU. One that a kernel's fault has spoilt is replaced."""
    yield
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)
            raise
        torch.cuda.empty_cache()
