"""The documentation's Python blocks run, a page at a time."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import ridgeline as rl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_examples_run(device, page, monkeypatch):
    code = code_of(page).replace("torch.cuda.is_available()", str(device == "cuda"))
    monkeypatch.setitem(sys.modules, "page", ModuleType("page"))  # torch.compile looks it up
    names = vars(sys.modules["page"])
    exec(compile(code, page.name, "exec"), names)
    assert names["device"] == device
    for kernel in (value for value in names.values() if isinstance(value, rl.Kernel)):
        dtypes = dict.fromkeys(kernel.code.interface.dtype_variables, "bfloat16")
        assert kernel.compile("sm_90a", **dtypes)["spill_bytes"] == 0


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = [*rl.__all__, *rl.spec.__all__, *rl.math.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
    assert all(getattr(rl, name) for name in rl.__all__)
