"""Random last layers, and comparisons of the ops that start from one."""

import torch
from torch.nn import functional

from ridgeline.accuracy import check_no_worse


def head(device, dtype, tokens=(2, 200), width=24, classes=777, bias=False):
    x = torch.randn(*tokens, width, device=device).to(dtype)
    matrix = (torch.randn(classes, width, device=device) * 2 / width**0.5).to(dtype)
    return x, matrix, torch.randn(classes, device=device).to(dtype) if bias else None


def log_softmax(x, matrix, bias=None, temperature=1.0, softcap=None):
    """By PyTorch alone."""
    logits = functional.linear(x, matrix, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    return (logits / temperature).log_softmax(-1)


def widened(x):
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


def results(function, given, trained=3, weights=None):
    """The results of `function(*given)`, and the gradients of the first `trained` arguments.

    `weights` has an incoming gradient, or None, for each result.
    """
    leaves = [x if x is None else x.detach().requires_grad_() for x in given[:trained]]
    found = function(*leaves, *given[trained:])
    found = found if isinstance(found, tuple) else (found,)
    weights = weights or [torch.ones_like(found[0])]
    used = [(y, dy.to(y.dtype)) for y, dy in zip(found, weights, strict=False) if dy is not None]
    outputs, incoming = zip(*used, strict=True)
    return found, torch.autograd.grad(outputs, [x for x in leaves if x is not None], incoming)


def check(ours, stock, given, trained=3, weights=None):
    """Results to float32's rounding, since no logit is rounded; gradients no worse than stock's."""
    found, gradients = results(ours, given, trained, weights)
    _, original = results(stock, given, trained, weights)
    expected, exact = results(stock, [*map(widened, given)], trained, weights)
    for result, wanted in zip(found, expected, strict=True):
        assert result.dtype == torch.float32
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=3e-5)
    for name, *compared in zip(
        ("dx", "dweight", "dbias"), gradients, original, exact, strict=False
    ):
        check_no_worse(*(x.flatten() for x in compared), name)
    return found, gradients
