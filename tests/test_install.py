"""Ridgeline works away from its checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
USE = """
import numpy, ridgeline as rl
from ridgeline.bench import job
from ridgeline.ops.rows import config, norm
assert rl.swiglu(*numpy.full((2, 3), 32, "float32")).tolist() == [1024] * 3
chosen = config.row_config(config.Work.ONE, 64, config.Vectors(8), config.OLDER_CHIP)
kernel = norm.forward_kernel(chosen, norm.Form(*[False] * 4))
assert kernel.compile("sm_90a", X="float16", Y="float16") and job._TEXT.is_file()
print(rl.__file__)
"""


def pip(*arguments):
    options = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if path.parent.name != "__pycache__"}


@pytest.mark.long
@pytest.mark.parametrize("origin", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
def test_an_installed_copy_runs(origin, tmp_path):
    sdists = pytest.importorskip("hatchling.builders.sdist")
    if origin == "wheel":
        (sdist,) = sdists.SdistBuilder(str(ROOT)).build(directory=str(tmp_path))
        pip("wheel", sdist, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("ridgeline-*-py3-none-any.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site packages"
    pip("install", source, "--target", site)
    if origin == "wheel":  # git would leave out what is not committed yet
        assert files_in(site / "ridgeline") == files_in(ROOT / "src" / "ridgeline")

    def output_of(*arguments):
        path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
        variables = {**os.environ, "PYTHONPATH": path, "RIDGELINE_CACHE": str(tmp_path / "c")}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=variables, text=True
        )

    assert output_of("-c", USE).startswith(str(site))
    assert "CPU kernels can run" in output_of(site / "bin" / "ridgeline", "doctor")
