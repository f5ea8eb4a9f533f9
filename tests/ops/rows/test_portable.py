"""The CPU code on other instruction sets and compilers. Each runs where its tools are installed."""

import shutil
import subprocess
from pathlib import Path

import pytest

from ridgeline.jit import cc
from ridgeline.jit.unit import INCLUDE_FOLDER
from ridgeline.ops.rows import bounds, gated, loss, norm, rotary, softmax
from ridgeline.ops.rows.column_sum import column_sum_kernel
from ridgeline.ops.rows.signature import FOLDER
from ridgeline.system import cpu

HERE = dict.fromkeys([cpu.baseline(), cpu.instruction_set()])


@pytest.mark.parametrize(
    ("compiler", "target", "emulator"),
    [
        *((compiler, target, []) for compiler in ("cc", "clang") for target in HERE),
        ("aarch64-linux-gnu-gcc", "armv8-a", ["qemu-aarch64"]),
    ],
)
@pytest.mark.long
def test_skeleton_runs_and_kernels_compile(compiler, target, emulator, tmp_path, monkeypatch):
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            pytest.skip(f"no {tool}")
    source, program = Path(__file__).with_name("portable_check.c"), tmp_path / "check"
    flags = [
        "-O2",
        "-w",
        *cpu.INSTRUCTION_SETS[target],
        f"-I{INCLUDE_FOLDER}",
        f"-I{FOLDER / 'cpu'}",
    ]
    static = ["-static"] * len(emulator)
    subprocess.run(
        [compiler, *flags, *static, source, "-o", program, "-lm", "-pthread"], check=True
    )
    done = subprocess.run([*emulator, program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")

    if compiler == "cc" and target == cpu.instruction_set():
        return  # every other test compiles for this
    monkeypatch.setenv("CC", compiler)
    for kernel in (
        norm.forward_kernel(None, norm.Form(*[True] * 7)),
        norm.backward_kernel(None, norm.Form(*[True] * 7)),
        *(softmax.softmax_kernel(None, backward, backward) for backward in (False, True)),
        *(
            kernel(None, loss.Form(*[True] * 6))
            for kernel in (loss.forward_kernel, loss.backward_kernel)
        ),
        loss.total_kernel(None, True, True),
        bounds.bounds_kernel(),
        rotary.rotary_kernel(None, rotary.Form(*[True] * 4)),
        gated.gated_kernel(None, "halves", 1, True),
        column_sum_kernel(True),
    ):
        names = kernel.code.interface.dtype_variables
        dtypes = dict(zip(names, ["bfloat16", "float16", "float32"] * 3, strict=False))
        dtypes.update({"T": "int64"} if "T" in names else {})
        assert cc.compile_unit(kernel.code.unit(target, dtypes)).image.startswith(b"\x7fELF")
