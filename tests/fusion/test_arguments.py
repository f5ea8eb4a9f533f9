"""An epilogue that asks what kind of thing an argument is never takes the wrong branch."""

import pytest
import torch

import ridgeline as rl

A, ROW = torch.arange(4.0).view(2, 2), torch.tensor([3.0, 5.0])


class Layer:
    def finish(self, acc, k):
        return acc + k if hasattr(k, "shape") else acc


FUNCTIONS = [
    lambda acc, k: acc + k if isinstance(k, torch.Tensor) else acc,
    rl.epilogue(lambda acc, k: acc + k if torch.is_tensor(k) else acc),
    Layer().finish,
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
def test_only_what_arrives_as_it_is_may_be_asked_for_its_type(function, compiles):
    def run(k):
        return rl.gemm(A, A, epilogue=function, args=(k,))

    torch.compiler.reset()
    whole = torch.compile(run, backend="eager", fullgraph=True) if compiles else run
    assert torch.equal(whole(None), A @ A)
    with pytest.raises(Exception, match=r"\(k\.\.\.\)` asks about a stand-in"):
        whole(ROW)
