"""What works on a stock model works on a kernelized one, and gives the same."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ridgeline as rl
from tests.support.twins import batch, compare, gradients, step, tiny, untouched


class Embedded(nn.Module):
    """A language model as a function of one tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, x):
        return self.model(inputs_embeds=x, use_cache=False).logits


def eager(family="llama"):
    """PyTorch's fused attention has no second derivative."""
    return tiny(family=family, attn_implementation="eager", num_hidden_layers=1)


def needs_torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")


def traced(f, x):
    needs_torchscript()
    torch.jit.save(torch.jit.trace(f, x, check_trace=False), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(2 * x)


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def penalty(f, x):
    (dx,) = torch.autograd.grad(f(x.requires_grad_()).square().sum(), x, create_graph=True)
    found = torch.autograd.grad(dx.square().sum(), [*f.parameters()], materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


USES = {
    "gradient penalty": penalty,
    "hessian": lambda f, x: hessian(lambda s: f(x * s).square().mean(), torch.ones(3, 1)),
    "vectorized jacobian": lambda f, x: jacobian(lambda x: f(x)[..., :2], x, vectorize=True),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, 2 * x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "forward mode": dual,
    "functional call": lambda f, x: torch.func.functional_call(
        f, {name: 2 * weight for name, weight in f.named_parameters()}, x
    ),
    "export": lambda f, x: torch.export.export(f, (x,)).module()(2 * x),
    "strict export": lambda f, x: torch.export.export(f, (x,), strict=True).module()(2 * x),
    "trace": traced,
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("family", "use"), [*(("qwen3", use) for use in USES), ("gpt2", "gradient penalty")]
)
def test_derivatives_transforms_and_exports(family, use):
    def scenario(model, kernelize):
        return {use: USES[use](Embedded(kernelize(model)), torch.randn(1, 3, 64))}

    compare(scenario, eager(family))


def test_the_fused_loss_has_a_second_derivative():
    def scenario(model, kernelize):
        weights = [*kernelize(model).parameters()]
        first = torch.autograd.grad(model(**batch()).loss, weights, create_graph=True)
        sum(x.square().sum() for x in first).backward()
        return gradients(model)

    compare(scenario, eager())


def test_onnx_gets_the_original_operations():
    onnx = pytest.importorskip("onnx")
    model = rl.kernelize(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()))
    torch.onnx.export(model, (torch.randn(2, 8),), file := io.BytesIO(), dynamo=False)
    kinds = {node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node}
    assert {"LayerNormalization", "Gemm"} <= kinds


def test_script_says_what_to_do():
    needs_torchscript()
    model = rl.kernelize(nn.Sequential(nn.LayerNorm(8)))
    with pytest.raises(rl.RidgelineError, match=r"rl\.restore"):
        torch.jit.script(model)
    assert torch.jit.script(rl.restore(model))(torch.ones(8)).shape == (8,)


class Squashing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].tanh() if function is functional.silu else function(*args, **kwargs or {})


class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (
            op(*args, **kwargs or {}) * 2
            if op is torch.ops.aten.rsqrt.default
            else op(*args, **kwargs or {})
        )


@pytest.mark.parametrize("mode", [Squashing, Doubling])
def test_a_mode_sees_the_original_operations(mode):
    def scenario(model, kernelize):
        step(kernelize(model))
        with mode():
            return step(model)

    compare(scenario, tiny())


def test_a_default_device_is_no_reason_to_step_aside():
    norm = rl.kernelize(nn.RMSNorm(8))
    with torch.device("cpu"):
        assert "Ridgeline" in norm(torch.ones(8)).grad_fn.name()


def test_a_shallow_copy_runs_its_own_members():
    def scenario(model, kernelize):
        twin = copy.copy(kernelize(model))
        twin._modules = dict(twin._modules)
        twin.lm_head = nn.Linear(64, model.config.vocab_size)
        return step(twin) | {"original": step(model)["loss"]}

    compare(scenario, tiny())


@pytest.mark.long
@pytest.mark.parametrize(
    "made", [untouched, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_deleted_model_is_freed_at_once(made):
    step(rl.kernelize(tiny()))  # what libraries keep of their first call is not ours
    gc.collect()
    gc.disable()
    try:
        original = rl.kernelize(tiny())
        model = made(original)
        step(model)
        weights = [weakref.ref(x) for x in (*model.parameters(), *model.modules())]
        original = original if model is not original else None
        del model
        assert not [x for x in weights if x() is not None]
    finally:
        gc.enable()


def test_a_forward_that_is_kept_outlives_its_model():
    stock = tiny()
    forward = rl.kernelize(copy.deepcopy(stock)).forward
    torch.testing.assert_close(forward(**batch()).loss, stock(**batch()).loss)


def passing_hook(model):
    return model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *_: None)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_in_backward", [False, True])
@pytest.mark.parametrize("watch", [lambda _: FlopCounterMode(display=False), passing_hook])
def test_a_checkpoint_is_replayed_as_it_ran(device, watch, is_in_backward):
    def scenario(model, kernelize):
        kernelize(model).gradient_checkpointing_enable()
        with nullcontext() if is_in_backward else watch(model):
            loss = model(**batch(device), use_cache=False).loss
        loss = loss + model(**batch(device, seed=1), use_cache=False).loss
        with watch(model) if is_in_backward else nullcontext():
            loss.backward()
        return gradients(model)

    compare(scenario, tiny(device, num_key_value_heads=4))  # PyTorch 2.11 cannot count GQA


def test_flops_are_counted_as_for_stock():
    def scenario(model, kernelize):
        kernelize(model)
        with FlopCounterMode(display=False) as counter:
            step(model)
        return {"flops": torch.tensor(float(counter.get_total_flops()))}

    compare(scenario, tiny())


def test_a_model_may_outlive_our_globals_as_it_does_at_exit(monkeypatch):
    model, errors = rl.kernelize(nn.RMSNorm(32)), []
    monkeypatch.setattr("sys.unraisablehook", errors.append)
    monkeypatch.setattr("ridgeline.swap.patch._METHODS", None)
    monkeypatch.setattr("ridgeline.swap.patch.Patch", None)
    attributes = vars(model)
    del model
    assert not errors
    assert "forward" not in attributes
