"""The CPU code on other instruction sets and compilers. Each runs where its tools are installed."""

import shutil
import subprocess
from pathlib import Path

import pytest

from ridgeline.jit import cc
from ridgeline.jit.unit import INCLUDE_FOLDER
from ridgeline.ops.rows import gated, norm
from ridgeline.ops.rows.column_sum import column_sum_kernel
from ridgeline.ops.rows.skeleton import FOLDER
from ridgeline.system import cpu

HERE = dict.fromkeys([cpu.baseline(), cpu.instruction_set()])


@pytest.mark.parametrize(
    ("compiler", "target", "emulator"),
    [
        *((compiler, target, []) for compiler in ("cc", "clang") for target in HERE),
        ("aarch64-linux-gnu-gcc", "armv8-a", ["qemu-aarch64"]),
    ],
)
def test_skeleton_runs_and_kernels_compile(compiler, target, emulator, tmp_path, monkeypatch):
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            pytest.skip(f"no {tool}")
    source, program = Path(__file__).with_name("portable_check.c"), tmp_path / "check"
    flags = ["-O2", "-w", *cpu.INSTRUCTION_SETS[target], f"-I{INCLUDE_FOLDER}", f"-I{FOLDER}"]
    static = ["-static"] * len(emulator)
    subprocess.run(
        [compiler, *flags, *static, source, "-o", program, "-lm", "-pthread"], check=True
    )
    done = subprocess.run([*emulator, program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")

    monkeypatch.setenv("CC", compiler)
    for kernel in (
        norm.forward_kernel(None, True, True),
        norm.backward_kernel(None, True, True, True),
        gated.gated_kernel(None, "rows", False),
        gated.gated_kernel(None, "halves", True),
        column_sum_kernel(True),
    ):
        names = kernel.code.interface.dtype_variables
        dtypes = dict(zip(names, ["bfloat16", "float16", "float32"] * 2, strict=False))
        assert cc.compile_unit(kernel.code.unit(target, dtypes)).image.startswith(b"\x7fELF")
