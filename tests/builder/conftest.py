import json
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest

from ridgeline.builder.native import toolchain
from ridgeline.errors import SetupError
from ridgeline.jit import cc, packs
from tests.support.processes import ROOT
from tests.support.projects import run_ridgeline


@pytest.fixture(autouse=True)
def _own_hub(hub):
    """No test here may reach the real Hub."""


@pytest.fixture(autouse=True)
def _any_checkout():
    """Ridgeline's own may have uncommitted changes while it is tested."""
    warnings.filterwarnings("ignore", ".*it is a dirty build")
    packs._opened.cache_clear()


@pytest.fixture(scope="session")
def starter(tmp_path_factory):
    """What `init` writes, built with no edit. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("starter") / "My Kernel"
    run_ridgeline("init", folder)
    run_ridgeline("build", folder)
    return folder


@pytest.fixture
def copy(starter, tmp_path):
    return Path(shutil.copytree(starter, tmp_path / "a $copy"))


@pytest.fixture
def report(ridgeline):
    return lambda *arguments, **options: json.loads(ridgeline(*arguments, "--json", **options))


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A folder with a stand-in for libcuda."""
    folder, source = tmp_path_factory.mktemp("driver"), ROOT / "tests/support/telling_driver.c"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*cc.command(), *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


def _found(find):
    try:
        return find()
    except SetupError as reason:
        pytest.skip(str(reason))


@pytest.fixture
def hip():
    return _found(toolchain.hip)


@pytest.fixture
def cargo():
    return _found(toolchain.cargo)


@pytest.fixture
def nvcc():
    return _found(toolchain.nvcc)


@pytest.fixture
def sycl_runtime():
    """The variables with which a process finds the runtime that came with the compiler."""
    _found(toolchain.ocloc)
    return {"LD_LIBRARY_PATH": Path(_found(toolchain.icpx).compiler.command[0]).parents[1] / "lib"}
