import os
import subprocess
import sys
import textwrap

import torch

import ridgeline as rl
from ridgeline import spec
from ridgeline.accuracy import check_close, references

SCALE_CUDA = """
__global__ void scale(const float* x, float* y, float a, long long n) {
  long long i = blockIdx.x * 256LL + threadIdx.x;
  if (i < n) y[i] = a * x[i];
}
"""
SCALE_C = """
void scale(const float* x, float* y, float a, int64_t n) {
  for (int64_t i = 0; i < n; ++i) y[i] = a * x[i];
}
"""


def scale_kernel(cuda=SCALE_CUDA, cpu=SCALE_C, **options):
    n, a = spec.Var("n", "int64"), spec.Var("a", "float32")
    x = spec.Tensor("x", [n], "float32")
    y = spec.Tensor("y", [n], "float32", access="write")
    launch = rl.Cuda(cuda, grid=spec.ceil_div(n, 256), block=256)
    return rl.Kernel("scale", params=[x, a, y], args=[x, y, a, n], cuda=launch, cpu=cpu, **options)


def both_kernel(name, params, args, prototype, body, **options):
    """A kernel whose one body runs on either back end, on a single thread."""
    source = f"void {name}({prototype}) {{ {body} }}"
    launch = rl.Cuda(f"__global__ {source}", grid=1, block=1)
    return rl.Kernel(name, params, args, cuda=launch, cpu=source, **options)


def check_op(name, *arrays, dy=None, **options):
    """Checks an op's result and every gradient against float64, and that it changed no input."""
    leaves = [None if array is None else array.detach().requires_grad_() for array in arrays]
    present = [leaf for leaf in leaves if leaf is not None]
    y = getattr(rl, name)(*leaves, **options)
    assert (y.dtype, y.device) == (options.pop("out_dtype", leaves[0].dtype), leaves[0].device)
    dy = torch.randn_like(y) if dy is None else dy
    before = [tensor.detach().clone() for tensor in (*present, dy)]
    results = [y, *torch.autograd.grad(y, present, dy)]
    expected = getattr(references, name)(*arrays, dy=dy, **options)
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        check_close(result, reference, f"{name}, result {index}")
    for tensor, copy in zip((*present, dy), before, strict=True):
        torch.testing.assert_close(tensor, copy, rtol=0, atol=0, equal_nan=True)


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def environment(**variables):
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])  # noqa: PTH120
    return {**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in variables.items()}}


def run_python(code, **variables):
    done = subprocess.run(
        python_command(code),
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
