"""What a forward does around a fused call happens as it is written, and in that order."""

import copy
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ridgeline as rl
from ridgeline.recipes.fusion import fit


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(32) + 1)

    def forward(self, x):
        y = x.float()
        return self.weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Hidden(nn.Module):
    """Its `with` block keeps a recording out."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        with torch.enable_grad():
            return self.function(x)


def layer_of(forward, **state):
    layer = type("Layer", (nn.Module,), {"forward": forward})()
    for name, value in {"norm": Norm(), "linear": nn.Linear(32, 32), **state}.items():
        setattr(layer, name, value)
    return layer


def three_steps(layer, arguments):
    torch.manual_seed(1)
    found = []
    for _ in range(3):
        x = torch.randn(2, 3, 4, 32, dtype=layer.norm.weight.dtype, requires_grad=True)
        y = layer(x * 1, *copy.deepcopy(arguments))
        found += y, *torch.autograd.grad(y, x, torch.randn(y.shape, dtype=y.dtype))
    return found


def check(layer, *arguments, **tolerances):
    """It gives the report's entry for the layer itself, if that is swapped."""
    ours = rl.kernelize(copy.deepcopy(layer))
    actual, expected = three_steps(ours, arguments), three_steps(layer, arguments)
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-4, **tolerances})
    return next((x for x in rl.kernel_report(ours) if x.swapped and not x.path), None)


def two_dropouts(self, x):
    total = x + self.linear(x)
    first, second = functional.dropout(total), functional.dropout(x)
    return self.norm(total) + first * second


def writes_by_position(self, x):
    y = self.linear(x)
    total = x + y
    functional.leaky_relu(y, 0.1, True)
    return self.norm(total)


def writes_the_sum(self, x):
    total = x + self.linear(x)
    self.writer(total)
    return self.norm(total)


def writes_a_view(self, x):
    y = self.linear(x)
    total = x + y
    self.writer(y[0])
    return self.norm(total)


def switches_off_gradients(self, x):
    total = x + self.linear(x)
    torch.set_grad_enabled(False)
    y = self.norm(total)
    torch.set_grad_enabled(True)
    return y + total


def edits_a_new_list(self, x):
    first, second = [1] * x.ndim, [1] * x.ndim
    first[0] = 2
    return self.norm(x + x).repeat(first).repeat(second)


def reshapes_its_input(self, x):
    x.unsqueeze_(0)
    return self.norm(x + x) * (1 if x.ndim == 5 else -1)


def asks_for_a_tuple(self, x):
    parts = self.norm(x + x).chunk(2)
    return parts[0] if isinstance(parts, tuple) else x


def views_a_permuted_result(self, x):
    return self.norm(x.transpose(0, 1)).transpose(0, 1).view(-1, 32)


def views_normed_heads(self, x):
    heads = torch.cat((x, x), -1)[..., :32].transpose(1, 2)
    return self.norm(heads).transpose(1, 2).view(-1, 32)


@pytest.mark.parametrize(
    "forward",
    [
        two_dropouts,
        writes_by_position,
        writes_the_sum,
        writes_a_view,
        switches_off_gradients,
        edits_a_new_list,
        reshapes_its_input,
        asks_for_a_tuple,
        views_a_permuted_result,
        views_normed_heads,
    ],
)
def test_it_gives_what_the_original_does(forward):
    check(layer_of(forward, writer=Hidden(torch.relu_)))


def scales_in_place(self, x):
    y = functional.rms_norm(x, (32,))
    y *= self.wide
    return y


def gates_in_place(self, x):
    return functional.silu(self.linear(x)).mul_(self.up(x).float())


def adds_to_an_mlp_in_place(self, x):
    y = self.down(functional.silu(self.linear(x)) * self.up(x))
    y += x.float()
    return y


@pytest.mark.parametrize("forward", [scales_in_place, gates_in_place, adds_to_an_mlp_in_place])
def test_an_operation_in_place_keeps_its_dtype(forward):
    layer = layer_of(forward, up=nn.Linear(32, 32), down=nn.Linear(32, 32)).bfloat16()
    layer.wide = nn.Parameter(torch.rand(32))
    assert check(layer, rtol=0.05, atol=0.05)


def test_a_parametrization_runs_as_often_as_in_the_original():
    down = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
    layer = layer_of(lambda self, x: self.down(functional.gelu(self.linear(x))), down=down)
    ours = rl.kernelize(copy.deepcopy(layer))
    for twin in (ours, layer):
        twin(torch.ones(2, 32))
    torch.testing.assert_close(ours.state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "dtype"), [(Norm, torch.float32), (None, torch.float16)])
def test_a_square_that_autocast_widens_stays_wide_unless_a_product_follows(
    kind, dtype, monkeypatch
):
    widened = {"pow": torch.float32}  # as on a GPU
    monkeypatch.setattr(sys.modules[fit.__module__], "widened_dtype", lambda x, _: widened.get(x))
    after, seen = kind() if kind else nn.Linear(32, 32), []
    layer = layer_of(lambda self, x: self.after(self.linear(x).relu() ** 2), after=after)
    after.register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))
    rl.kernelize(layer.half(), check=False)(torch.ones(2, 32).half())
    assert seen == [dtype]


def counts(self, x):
    self.state[0] += 1
    return self.norm(x + x) * self.state[0]


def appends(self, x):
    self.state.append(2.0)
    return self.norm(x + x) * sum(self.state)


def stores(self, x):
    self.state["last"] = x * 2
    return self.norm(x + x) + self.state["last"]


@pytest.mark.parametrize(
    ("forward", "state"),
    [
        (counts, [0]),
        (counts, np.zeros(1)),
        (appends, [1.0]),
        (appends, deque([1.0], 3)),
        (stores, {"last": torch.zeros(32)}),
    ],
)
def test_a_container_that_it_changes_is_read_afterwards(forward, state):
    check(layer_of(forward, state=copy.deepcopy(state)))


def test_an_argument_that_it_changes_is_read_afterwards():
    def forward(self, x, seen):
        seen["x"] = x
        return self.norm(x + x) * (1 if len(seen) > 0 else -1)

    check(layer_of(forward), {})


def test_a_container_that_it_only_fills_is_no_obstacle():
    def forward(self, x):
        self.state["calls"] += 1
        return self.norm(x + x)

    layer = layer_of(forward, state={"calls": 0})
    assert check(layer)
    rl.kernelize(layer)(torch.randn(2, 32))
    assert layer.state == {"calls": 4}


def test_new_keyword_defaults_are_seen():
    def forward(self, x, *, scale=1.0):
        return self.norm(x + x) * scale

    layer, x = rl.kernelize(layer_of(forward)), torch.randn(2, 32)
    before = layer(x)
    forward.__kwdefaults__ = {"scale": 2.0}
    torch.testing.assert_close(layer(x), 2 * before)


def test_a_keyword_default_that_changes_in_place_is_seen():
    def forward(self, x, *, scale=1.0):
        return self.norm(x + x) * scale

    layer, x = rl.kernelize(layer_of(forward)), torch.randn(2, 32)
    before = layer(x)
    forward.__kwdefaults__["scale"] = 2.0
    torch.testing.assert_close(layer(x), 2 * before)


@pytest.mark.parametrize("new", [1.0, True])
def test_an_equal_tuple_of_other_types_is_seen(new):
    def forward(self, x, one=1):
        return self.norm(x + x), f"{self.steps} {one!r}"

    layer, x = rl.kernelize(layer_of(forward, steps=(2, (1,)))), torch.randn(2, 32)
    assert layer(x)[1] == "(2, (1,)) 1"
    assert rl.kernel_report(layer)[0].swapped
    layer.steps = (2, (new,))
    assert layer(x)[1] == f"{layer.steps} 1"
    forward.__defaults__ = (new,)
    assert layer(x)[1] == f"{layer.steps} {new!r}"


IS_ON = False


def flips_a_global():
    global IS_ON
    IS_ON = not IS_ON


class Settings:
    def __init__(self):
        self.is_on, self.eps, self.act, self.table = False, 1e-6, torch.tanh, {"is_on": False}

    def flip(self):
        self.is_on = not self.is_on


def changing(change):
    """A layer that reads all these settings after a call of `change`, which is not followed."""
    is_on = False

    def flips_a_nonlocal(_):
        nonlocal is_on
        is_on = not is_on

    def forward(self, x):
        total = x + self.linear(x)
        self.helper(None)
        y = self.norm(total) + functional.rms_norm(x, (32,), eps=self.settings.eps)
        flags = IS_ON, is_on, self.settings.is_on, self.settings.table["is_on"], self.norm.training
        return self.settings.act(y) * sum(2**at for at, flag in enumerate(flags) if flag)

    settings, change = Settings(), change or flips_a_nonlocal
    return layer_of(forward, settings=settings, helper=Hidden(lambda _: change(settings)))


def sets_eps(settings):
    settings.eps += 1


def sets_the_activation(settings):
    settings.act = torch.sin


CHANGES = {
    "global": lambda _: flips_a_global(),
    "nonlocal": None,
    "method": lambda settings: settings.flip(),
    "constant": sets_eps,
    "function": sets_the_activation,
    "item": lambda settings: settings.table.update(is_on=not settings.table["is_on"]),
    "setattr": lambda settings: setattr(settings, "is_on", not settings.is_on),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_helper_may_change_what_is_read_after_it(name, monkeypatch):
    found = []
    for prepare in (rl.kernelize, lambda layer: layer):
        monkeypatch.setitem(globals(), "IS_ON", False)
        torch.manual_seed(0)
        found.append(three_steps(prepare(changing(CHANGES[name])), ()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_a_helper_that_changes_something_else_is_no_obstacle():
    def counts_calls(settings):
        settings.calls = 1

    def forward(self, x):
        self.helper(None)
        return self.norm(x + x) * (2 if self.settings.is_on else 3)

    settings = Settings()
    assert check(
        layer_of(forward, settings=settings, helper=Hidden(lambda _: counts_calls(settings)))
    )
    layer = layer_of(forward, settings=settings, helper=nn.Identity())
    layer.helper.register_forward_hook(lambda *_: settings.flip())
    x = torch.randn(2, 32)
    torch.testing.assert_close(rl.kernelize(layer)(x), layer.norm(x + x) * 2)
    torch.testing.assert_close(layer(x), layer.norm(x + x) * 3)


def calls_its_argument(self, x, callback):
    callback()
    return self.norm(x + x) * (2 if IS_ON else 3)


def switches_a_mode(self, x, _):
    self.linear.train(x.shape[0] < 0)
    return self.norm(x + x) * (2 if self.linear.training else 3)


def asks_for_the_grad_mode(self, x, _):
    torch.set_grad_enabled(False)
    factor = 2 if torch.is_grad_enabled() else 3
    torch.set_grad_enabled(True)
    return self.norm(x + x) * factor


@pytest.mark.parametrize("forward", [calls_its_argument, switches_a_mode, asks_for_the_grad_mode])
def test_a_callback_or_pytorch_may_change_what_is_read_after_it(forward, monkeypatch):
    monkeypatch.setitem(globals(), "IS_ON", True)
    layer, x = rl.kernelize(layer_of(forward)), torch.randn(2, 32)
    torch.testing.assert_close(layer(x, flips_a_global), layer.norm(x + x) * 3)


def adds_in_place(self, x):
    x += self.linear(self.norm(x))
    x += self.linear(self.norm(x))
    return x


def adds_in_place_unrecorded(self, x):
    with torch.enable_grad():
        return adds_in_place(self, x)


def scales_a_view_in_place(self, x):
    y = self.linear(x)
    normed = self.norm(x + x) + self.norm(y)
    y[0] *= 2
    return normed + y


@pytest.mark.parametrize("norm", [Norm, lambda: nn.RMSNorm(32)])
@pytest.mark.parametrize(
    "forward", [adds_in_place, adds_in_place_unrecorded, scales_a_view_in_place]
)
def test_the_input_of_a_norm_may_be_written_in_16_bits(forward, norm):
    check(layer_of(forward, norm=norm()).bfloat16(), rtol=0.05, atol=0.15)


def test_the_caller_may_write_to_a_sum_that_was_normed_in_16_bits():
    def add_and_norm(self, x):
        total = x + self.linear(x)
        return self.norm(total), total

    def forward(self, x):
        with torch.enable_grad():
            y, total = self.inner(x)
            total += self.linear(y)
            return total

    check(layer_of(forward, inner=layer_of(add_and_norm)).bfloat16(), rtol=0.05, atol=0.15)


def test_a_norm_copies_no_input_that_only_the_recording_sees():
    def forward(self, x):
        total = x + self.norm(self.linear(x))
        return total + self.norm(self.linear(self.norm(total)))

    layer, x = rl.kernelize(layer_of(forward).bfloat16()), torch.randn(2, 32).bfloat16()
    with torch.profiler.profile() as profile:
        layer(x)
        layer.norm(x)
    assert [event.name for event in profile.events()].count("aten::clone") == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_the_report_counts_a_loss_only_if_a_call_has_fused_it(compiles, monkeypatch):
    monkeypatch.setattr("ridgeline.swap.judge.note_on", lambda *_: "a note")

    def forward(self, x, labels):
        return functional.cross_entropy(self.linear(x).float(), labels)

    layer, x = rl.kernelize(layer_of(forward)), torch.randn(4, 32)
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiles else layer
    assert "Loss: 1" in str(rl.kernel_report(layer))
    call(x, x.softmax(-1))
    assert "Loss: not fused" in str(report := rl.kernel_report(layer))
    assert report[0].reason.startswith("no LinearLoss so far")
    assert report[0].reason.endswith("; a note")
    call(x, torch.arange(4))
    call(x, x.softmax(-1))
    assert "Loss: 1" in str(rl.kernel_report(layer))


def test_rotated_heads_that_leave_their_layer_can_be_viewed():
    class Rotary(nn.Module):
        def forward(self, q, k, cos, sin):
            halves = q.chunk(2, -1), k.chunk(2, -1)
            return [torch.cat((a * cos - b * sin, b * cos + a * sin), -1) for a, b in halves]

    def forward(self, x):
        q, k = self.rotary(x.transpose(1, 2), self.linear(x).transpose(1, 2), *self.tables)
        return q.view(8, 3, 32) * k.view(8, 3, 32)

    layer = layer_of(forward, rotary=Rotary(), tables=tuple(torch.randn(2, 3, 16)))
    check(layer)
    assert any(x.swapped and x.path == "rotary" for x in rl.kernel_report(rl.kernelize(layer)))


def test_the_report_does_not_blame_a_forward_that_takes_no_input():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), Norm())
    assert not any("raises" in entry.reason for entry in rl.kernel_report(rl.kernelize(model)))


def test_an_item_that_it_sets_breaks_no_compiled_graph():
    layer, x = layer_of(edits_a_new_list), torch.randn(2, 32)
    expected = layer(x)
    compiled = torch.compile(rl.kernelize(layer), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), expected)


def test_an_attribute_that_is_only_compared_with_none():
    def forward(self, x, other):
        found, y = self.hidden(other), functional.rms_norm(x, (32,))
        return y if found.grad_fn is None else y + other

    layer, x = layer_of(forward, hidden=Hidden(torch.detach), norm=Norm()), torch.randn(2, 32)
    expected = layer(x, x)
    torch.testing.assert_close(rl.kernelize(layer)(x, x), expected)


@pytest.mark.filterwarnings("ignore:.*swapped nothing")
@pytest.mark.parametrize("is_a_class", [True, False])
def test_a_result_that_is_spread_over_a_call(is_a_class):
    def scaled(y, factor=1.0):
        return SimpleNamespace(y=y * factor)

    make = SimpleNamespace if is_a_class else scaled

    def forward(self, x):
        return make(**self.hidden(x), y=functional.rms_norm(x, (32,)).softmax(-1))

    stock = layer_of(forward, hidden=Hidden(lambda _: {"factor": 3.0}))
    ours, x = rl.kernelize(copy.deepcopy(stock)), torch.randn(2, 32)
    torch.testing.assert_close(vars(ours(x)), vars(stock(x)))
    assert rl.kernel_report(ours)[0].swapped == is_a_class


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_member_in_torchscript_is_left_alone():
    stock = nn.Sequential(Norm(), torch.jit.trace(nn.LayerNorm(32), x := torch.randn(2, 32)))
    expected = stock(x)
    torch.testing.assert_close(rl.kernelize(stock)(x), expected)
    assert [(y.path, y.swapped) for y in rl.kernel_report(stock)] == [("0", True), ("1", False)]


def test_a_member_that_a_new_hook_replaces_midway_is_an_error():
    def forward(self, x):
        y = self.hidden(x)
        return self.activation(self.linear(y)).softmax(-1)

    members = {"hidden": Hidden(torch.cos), "linear": nn.Linear(32, 32), "activation": nn.SiLU()}
    ours, x = rl.kernelize(layer_of(forward, **members)), torch.randn(2, 32)
    ours(x)
    ours.hidden.register_forward_hook(lambda *_: setattr(ours, "activation", nn.ReLU()))
    with pytest.raises(rl.RidgelineError, match="`activation` changed while its forward ran"):
        ours(x)
