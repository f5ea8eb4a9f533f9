"""Whatever is done to a layer after `kernelize` takes effect. One layer changes at a time, so that
a fusion has to look at each of its parts."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import ridgeline as rl
from tests.support.twins import compare, distance, step, tiny


def mixed(x):
    """Unlike a scale, this is not undone by the next norm."""
    return (mixed(x[0]), *x[1:]) if isinstance(x, tuple) else x + 0.5 * x.roll(1, -1)


def coarse(weight):
    unit = 2 * weight.detach().float().std().log2().round().exp2().item()
    return weight + ((weight / unit).round() * unit - weight).detach()


class QuantisedLinear(nn.Linear):
    def forward(self, x):
        return functional.linear(x, coarse(self.weight), self.bias)


class QuantisedWeight(nn.Parameter):
    """Some libraries leave the layer alone, and change the type of its weight."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is functional.linear:
                args = (args[0], coarse(args[1]), *args[2:])
            return function(*args, **kwargs or {})


class Mixing(nn.Module):
    def forward(self, weight):
        return mixed(weight)


def forward_hook(model, path, layer):
    return layer.register_forward_hook(lambda _, __, y: mixed(y))


def pre_hook(model, path, layer):
    return layer.register_forward_pre_hook(lambda _, args: mixed(args))


def backward_hook(model, path, layer):
    return layer.register_full_backward_hook(lambda _, dx, __: mixed(dx))


def global_hook(model, path, layer):
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, y: mixed(y) if module is layer else None
    )


@contextmanager
def wrapped_forward(model, path, layer):
    """As Accelerate does to offload weights."""
    inner, was_set = layer.forward, "forward" in vars(layer)
    layer.forward = lambda *args, **kwargs: mixed(inner(*args, **kwargs))
    yield
    if was_set:
        layer.forward = inner
    else:
        del layer.forward


@contextmanager
def parametrization(model, path, layer):
    parametrize.register_parametrization(layer, "weight", Mixing())
    yield
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)


@contextmanager
def quantised_layer(model, path, layer):
    quantised = QuantisedLinear(layer.in_features, layer.out_features, device="meta")
    quantised.weight, quantised.bias = layer.weight, layer.bias
    model.set_submodule(path, quantised)
    yield
    model.set_submodule(path, layer)


@contextmanager
def quantised_weight(model, path, layer):
    plain = layer.weight
    layer.weight = QuantisedWeight(plain.detach())
    yield
    layer.weight = plain


def has_weight(path, layer):
    return hasattr(layer, "weight") and not isinstance(layer, nn.Embedding)


def is_linear(path, layer):
    return isinstance(layer, nn.Linear)


def is_block_or_has_weight(path, layer):
    return has_weight(path, layer) or path.endswith(("attn", "mlp", "act_fn", ".0"))


CHANGES = {
    forward_hook: is_block_or_has_weight,
    pre_hook: has_weight,
    backward_hook: has_weight,
    global_hook: is_block_or_has_weight,
    wrapped_forward: is_block_or_has_weight,
    parametrization: has_weight,
    quantised_layer: is_linear,
    quantised_weight: is_linear,
}
OTHER_FAMILIES = ["qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt2"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "change"),
    [("llama", change) for change in CHANGES]
    + [(family, forward_hook) for family in OTHER_FAMILIES]
    + [pytest.param(x, parametrization, marks=pytest.mark.slow) for x in OTHER_FAMILIES],
)
def test_a_changed_layer_is_never_bypassed(device, family, change):
    def scenario(model, kernelize):
        plain = step(kernelize(model), device)
        results = {}
        for path, layer in list(model.named_modules()):
            # Of the second block, only the norm that may be fused with the first one's residual.
            is_repeat = ".1." in path and not path.endswith(("input_layernorm", "ln_1"))
            if is_repeat or not CHANGES[change](path, layer):
                continue
            announced = warnings.catch_warnings(action="ignore", category=rl.RidgelineWarning)
            with announced, change(model, path, layer):
                changed = step(model, device)
            shared = plain.keys() & changed.keys()
            moved = max(distance(changed[name], plain[name]) for name in shared)
            assert moved > 0.05, f"{path} was bypassed"
            results |= {(path, name): value for name, value in changed.items()}
        return results | step(model, device)

    compare(scenario, tiny(device, family))
