"""Runs CUDA kernels on the CPU, with their warps, barriers, TMA and tensor cores.

A kernel's own source is compiled as C++, with a call in place of each piece of inline PTX. It finds
wrong indices, deadlocks and missing waits. It takes kernels whose arguments are structs.
"""

import ctypes
import hashlib
import math
import re
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path

from ridgeline import settings
from ridgeline.spec import Shape, Tensor, Var
from ridgeline.spec.expr import evaluate
from ridgeline.spec.interface import TensorMap
from ridgeline.spec.params import View

HERE = Path(__file__).parent
COMPILER = shutil.which("g++")
_STRING = r'"(?:[^"\\]|\\.)*"'


def _compiler(*arguments, **given):
    command = [COMPILER, "-std=c++17", "-w", "-U_FORTIFY_SOURCE", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **given)
    assert not done.returncode, done.stderr[:3000]
    return done.stdout


def _library(text, *flags):
    folder = settings.cache_folder().parent / "emulated"
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{id(text)}")
        _compiler("-xc++", "-", "-shared", "-fPIC", *flags, "-o", draft, input=text)
        draft.rename(path)
    return str(path)


@cache
def _runtime():
    path = _library(_compiler("-E", HERE / "instructions.cpp"), "-O2")
    launch = ctypes.CDLL(path, ctypes.RTLD_GLOBAL).launch
    launch.restype = ctypes.c_char_p
    return launch


def _closing(text, start):
    """Of the parenthesis before `start`."""
    depth = 1
    for token in re.compile(rf"{_STRING}|[()]").finditer(text, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise ValueError("a parenthesis is never closed")


def _as_call(inside):
    instruction = re.match(rf"(?:\s*{_STRING})+", inside)[0]
    operands = [
        f"{'&' * bool(found[1])}({inside[found.end() : _closing(inside, found.end())]})"
        for found in re.finditer(r'"([=+]?)[a-z]"\s*\(', inside)
    ]
    return f"emulator::run({', '.join([instruction, *operands])})" if instruction != '""' else ""


@cache
def _entry(code, dtypes):
    source, main = code.source("sm_90a", dict(dtypes)), ""
    for text in reversed(source.files.values()):
        main = text.replace(f'#include "{code.interface.name}.cu"', main) if main else text
    folders = [f"-I{folder}" for folder in source.include_folders]
    text = _compiler("-E", "-P", "-xc++", "-include", HERE / "cuda.h", *folders, "-", input=main)
    text = text.replace("extern __shared__", "extern").replace("__shared__", "static")
    first, *pieces = re.split(r"\basm(?:\s+volatile)?\s*\(", text)
    text = first + "".join(_as_call(x[: (end := _closing(x, 0))]) + x[end + 1 :] for x in pieces)
    args = ", ".join(f"*({arg.c_type}*)args[{at}]" for at, arg in enumerate(code.interface.args))
    text += f'extern "C" void entry(void** args) {{ {code.interface.name}({args}); }}'
    flags = "-O1", "-fno-strict-aliasing", "-fwrapv", "-Wl,-Bsymbolic", "-fno-gnu-unique"
    return ctypes.CDLL(_library(text, *flags)).entry


def _field(field, given, values):
    if isinstance(field, TensorMap):
        tensor, (box_inner, inner_extent) = field.tensor, field.ragged
        sizes = tensor.shape[3], 2 * tensor.strides[1], 2 * tensor.strides[2], inner_extent
        words = given[tensor.name].data_ptr(), *(evaluate(x, values) for x in sizes)
        return struct.pack("7Q72x", *words, field.box[0], box_inner)
    if isinstance(field, Tensor):
        return struct.pack("Q", given[field.name].data_ptr())
    if isinstance(field, Var) and not field.is_integer:
        return struct.pack("d" if field.dtype == "float64" else "f4x", given[field.name])
    return struct.pack("q", 0 if field is None else evaluate(field, values))


def run(code, dtypes, structs, blocks, threads, bounds=(0, 2**63)):
    """Asynchronous copies have to stay within one of the pairs of addresses in `bounds`."""
    launch = _runtime()
    failure = launch(
        _entry(code, tuple(dtypes.items())),
        (ctypes.c_char_p * len(structs))(*structs),
        blocks,
        threads,
        (ctypes.c_uint64 * len(bounds))(*bounds),
        len(bounds),
    )
    assert not failure, f"{code.interface.name}: {failure.decode()}"


def launcher(code, dtypes):
    """What `Code._load` gives, for tensors on the CPU. Whatever a kernel writes starts as NaN."""
    params = code.interface.params

    def launch(*args):
        if len(args) > len(params):  # with a fingerprint, which it never confirms
            return None
        given, values, bounds = {p.name: x for p, x in zip(params, args, strict=True)}, {}, []
        for param, x in zip(params, args, strict=True):
            if isinstance(param, Shape):
                values |= {dim.name: int(n) for dim, n in zip(param.dims, x, strict=True)}
            elif isinstance(param, Var):
                values[param.name] = x
            elif isinstance(param, Tensor):
                if not isinstance(param, View):
                    declared = zip(param.shape + (param.strides or ()), x.shape + x.stride())  # noqa: B905
                    values |= {size.name: n for size, n in declared if isinstance(size, Var)}
                if param.is_written:
                    x.data.fill_(0 if param.zeroed else math.nan if x.is_floating_point() else -7)
                last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
                bounds += x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
        structs = [
            b"".join(_field(x, given, values) for x in s.fields) for s in code.interface.args
        ]
        geometry = (evaluate(x[0], values) for x in (code._geometry.grid, code._geometry.block))
        run(code, dtypes, structs, *geometry, bounds)
        return 1

    return launch
