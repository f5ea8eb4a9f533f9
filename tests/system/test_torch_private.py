import pickle
import re
from pathlib import Path

import pytest
import torch

import ridgeline as rl
from ridgeline.system import torch_private
from tests.support.processes import run_python

# These are asked for before their use, or serve one device or a benchmark.
OPTIONAL = (
    *("_dynamo.", "_C._get_privateuse1_backend_name", "_C._functorch"),
    *("_C._cuda_getDevice", "_C._cuda_getCurrentRawStream"),
    *("_C._cuda_endAllocateToPool", "_C._cuda_releasePool"),
)


def test_the_list_has_each_name_that_the_source_uses():
    files = (x for x in Path(rl.__file__).parent.rglob("*.py") if x.parent.name != "bench")
    pattern = r"(?<![\w.\"])torch\.((?:[a-z]\w*\.)*_[A-Za-z][\w.]*)"
    used = {name for file in files for name in re.findall(pattern, file.read_text())}
    listed = (*torch_private.FOR_OPS, *torch_private.FOR_MODELS)
    unknown = {x for x in used if not any(y.startswith(x) for y in listed)}
    assert {x for x in unknown if not x.startswith(OPTIONAL)} == set()
    assert torch_private.missing() is None


def test_kernelize_steps_aside_and_says_why(monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.RMSNorm(8)), torch.randn(2, 8)
    expected, stored = model(x), pickle.dumps(rl.kernelize(model))
    monkeypatch.delattr(torch._C, "_len_torch_function_stack")
    with pytest.warns(rl.RidgelineWarning, match="has no torch._C._len_torch_function_stack"):
        (entry, *others) = rl.kernel_report(rl.kernelize(model))
    assert "_len_torch_function_stack" in entry.reason
    assert not any(entry.swapped for entry in (entry, *others))
    assert torch.equal(model(x), expected)
    assert torch.equal(pickle.loads(stored)(x), expected)


WITHOUT_ANY = """
import warnings, torch, ridgeline as rl
from functools import reduce
from ridgeline.system import torch_private
model = torch.nn.RMSNorm(8)
for name in {*torch_private.FOR_OPS, *torch_private.FOR_MODELS} - {"_C._dynamo.guards"}:
    *path, last = name.split(".")
    if path[:1] not in (["Tensor"], ["nn"]) and "_pytree" not in path:
        delattr(reduce(getattr, path, torch), last)
with warnings.catch_warnings(action="ignore"):
    print(rl.kernel_report(rl.kernelize(model)))
try:
    rl.rms_norm(torch.ones(2, 8))
except rl.RidgelineError as error:
    print(error)
"""


def test_importing_needs_none_of_them():
    assert run_python(WITHOUT_ANY).count("which Ridgeline needs") == 2
