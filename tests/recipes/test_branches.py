"""A forward that asks whether a result is None is fused, and takes the side that the call does."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import ridgeline as rl


class Source(nn.Module):
    """Its `with` block keeps a recording out."""

    calls = 0

    def forward(self, x):
        with torch.enable_grad():
            self.calls += 1
            return SimpleNamespace(
                extra=x.cos() if x[0, 0] > 0 else None, more=x.sin() if x[0, 1] > 0 else None
            )


def normed(x):
    return functional.rms_norm(x, (32,)).softmax(-1)


def adds(self, x):
    found, y = self.source(x), normed(x) * x
    if found.extra is not None:
        y += self.factor * found.extra
    return y, found.extra


def fills_in(self, x):
    extra = self.source(x).extra
    if extra is None:
        extra = functional.dropout(self.linear(x))
    return normed(extra), x


def has_two_sides(self, x):
    found = self.source(x)
    y = self.linear(x) * self.factor if found.extra is None else x.exp() - found.extra
    return normed(y), x


def differs_in_a_number(self, x):
    return normed(x) * (2 if self.source(x).extra is None else self.factor), x


def returns_early(self, x):
    y = normed(x)
    if self.source(x).extra is None:
        return y, None
    return y.tanh(), x


def asks_twice(self, x):
    found, y = self.source(x), normed(x)
    if found.extra is not None:
        y = y * 2
    if found.more is None:
        y = y + 1
    return y, x


def asks_on_one_side(self, x):
    found, y = self.source(x), normed(x)
    if found.extra is None and found.more is None:
        y = y + 1
    return y, x


def asks_about_three(self, x):
    found, y = self.source(x), normed(x)
    first, second, third = found.extra, self.source(x.abs()).extra, found.more
    return (y + 1 if first is None and second is not None and third is None else y), x


def asks_about_two_of_four(self, x):
    found, other, y = self.source(x), self.source(-x), normed(x)
    a, b, c, d = found.extra, found.more, other.extra, other.more
    return (y + 1 if [v is None for v in (a, b, c, d)] == [True, False, False, True] else y), x


def asks_about_a_value_that_it_then_uses(self, x):
    found, other, y = self.source(x), self.source(x * 2), normed(x)
    a, b = found.extra, other.extra
    if (a is None) + (b is None) == 2:
        return y + 1, x
    return y * a.cos() * b.cos(), x


def asks_about_too_many(self, x):
    missing = [self.source(x).extra is None for _ in range(8)]
    return normed(x) * (2 if all(missing) else 3), x


def asks_whether_a_comparison_is_true(self, x):
    return normed(x) * (2 if (x.shape[0] > 1) is True else 3), x


def asks_for_the_index_of_a_device(self, x):
    return normed(x) * (2 if x.device.index is None else 3), x


def asks_for_a_shape_on_one_side(self, x):
    y = normed(x)
    if self.source(x).extra is None and x.shape[0] > 2:
        y = y + 1
    return y, x


def asks_in_vain(self, x):
    found, other = self.source(x), self.source(-x)
    count = sum(v is None for v in (found.extra, found.more, other.extra, other.more))
    return normed(x) * (2 if count > 4 else 3), x


def last_of(x):
    return next(reversed(x.unbind()))


def has_a_side_that_fails_on_symbols(self, x):
    y = normed(x)
    return (next(reversed(y.unbind())) if self.source(x).extra is None else y), x


def calls_what_fails_on_symbols(self, x):
    y = normed(x)
    return (last_of(y) if self.source(x).extra is None else y), x


def spreads_on_one_side(self, x):
    y = normed(x)
    return (y.view(*y.shape, 1).sum(-1) if self.source(x).extra is None else y), x


def layer_of(forward):
    layer = type("Layer", (nn.Module,), {"forward": forward})()
    layer.source, layer.linear, layer.factor = Source(), nn.Linear(32, 32), 3.0
    return layer


def results(layer, run):
    torch.manual_seed(1)
    found = []
    for layer.factor in (3.0, 5.0):
        for signs in torch.tensor([[1.0, 1], [-1, 1], [1, -1], [-1, -1]]):
            x = torch.randn(2, 32)
            x[0, :2] = signs
            y, other = run(x.requires_grad_())
            found += y, other, *torch.autograd.grad(y, x, torch.randn(y.shape))
    return [*found, layer.source.calls]


FUSED = (
    adds,
    fills_in,
    has_two_sides,
    differs_in_a_number,
    returns_early,
    asks_in_vain,
    calls_what_fails_on_symbols,
)
LEFT = (
    asks_twice,
    asks_on_one_side,
    asks_about_three,
    asks_about_two_of_four,
    asks_about_a_value_that_it_then_uses,
    asks_about_too_many,
    asks_whether_a_comparison_is_true,
    asks_for_the_index_of_a_device,
    asks_for_a_shape_on_one_side,
    has_a_side_that_fails_on_symbols,
    spreads_on_one_side,
)


@pytest.mark.filterwarnings("ignore:.*swapped nothing")
@pytest.mark.parametrize("forward", [*FUSED, *LEFT])
def test_each_call_takes_its_own_side(forward):
    layer = layer_of(forward)
    ours = rl.kernelize(copy.deepcopy(layer))
    torch.testing.assert_close(results(ours, ours), results(layer, layer), rtol=1e-4, atol=1e-4)
    assert any(x.swapped for x in rl.kernel_report(ours)) == (forward in FUSED)


@pytest.mark.filterwarnings("ignore:.*swapped nothing")
def test_an_error_for_a_missing_result_is_still_raised():
    def forward(self, x):
        if self.source(x).extra is None:
            raise ValueError("nothing came")
        return normed(x)

    with pytest.raises(ValueError, match="nothing came"):
        rl.kernelize(layer_of(forward))(-torch.ones(2, 32))


@pytest.mark.long
def test_both_sides_compile():
    layer = layer_of(adds)
    ours = rl.kernelize(copy.deepcopy(layer))
    compiled = torch.compile(ours, backend="eager")
    torch.testing.assert_close(results(ours, compiled), results(layer, layer))
