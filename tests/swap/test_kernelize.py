import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import ridgeline as rl
from ridgeline import blocks
from ridgeline.accuracy import check_no_worse
from tests.support.models import reason, results, swapped, tiny, tokens
from tests.support.processes import run_python


def runs_our_kernel(layer):
    weight = next(layer.parameters())
    return "Ridgeline" in type(layer(weight.new_ones(2, 64)).grad_fn).__name__


def test_the_model_computes_the_same_and_is_restored(device, dtype):
    model = tiny().to(device, dtype)
    stock, exact = results(model), results(copy.deepcopy(model).double())
    assert rl.kernelize(model) is model
    assert len(swapped(model)) == 13
    assert runs_our_kernel(model.model.norm)
    for compared in zip(results(model), stock, exact, strict=True):
        check_no_worse(*compared)
    assert rl.restore(model) is model
    assert all(map(torch.equal, results(model), stock))
    assert not list(rl.kernel_report(model))


@pytest.mark.parametrize("options", [{}, {"eps": 1e-3}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [(64,), (4, 16)])
def test_torch_rms_norm(device, dtype, shape, options):
    layer = nn.RMSNorm(shape, **options, device=device, dtype=dtype)
    x = torch.randn(5, *shape, device=device).to(dtype) * 1e-3
    stock = layer(x)
    with torch.autocast(device, torch.bfloat16):
        autocast_dtype = layer(x).dtype
    assert swapped(rl.kernelize(layer)) == [""]
    torch.testing.assert_close(layer(x), stock)
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == autocast_dtype
    with pytest.raises(RuntimeError, match="normalized_shape"):
        layer(x[..., :3])


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
def test_torch_layer_norm(device, dtype, options):
    layer = nn.LayerNorm((4, 16), **options, device=device, dtype=dtype)
    for weight in layer.parameters():
        nn.init.normal_(weight)
    x = torch.randn(5, 4, 16, device=device, dtype=dtype, requires_grad=True)
    stock = layer(x)
    assert swapped(rl.kernelize(layer)) == [""]
    torch.testing.assert_close(layer(input=x), stock)
    assert "Ridgeline" in type(layer(x).grad_fn.next_functions[0][0]).__name__


def test_autocast_with_float32_weights(device):
    model = tiny().to(device)
    exact = results(model)
    with torch.autocast(device, torch.bfloat16):
        stock = results(model)
    with torch.autocast(device, torch.bfloat16):
        ours = results(rl.kernelize(model))
    for compared in zip(ours, stock, exact, strict=True):
        check_no_worse(*compared)
    assert model.model.norm(torch.ones(64, device=device).half()).dtype == torch.float32


@pytest.mark.long
def test_compile_and_generate(device, compiled):
    model = tiny().to(device)
    stock, text = results(model), model.generate(tokens(model), max_new_tokens=4, do_sample=False)
    rl.kernelize(model, mode=rl.Mode.TRAINING | rl.Mode.TORCH_COMPILE)
    torch.testing.assert_close(results(compiled(model, backend="aot_eager")), stock)
    assert torch.equal(model.generate(tokens(model), max_new_tokens=4, do_sample=False), text)


def test_state_dict_copies_and_pickles():
    model = tiny()
    keys, bystander = list(model.state_dict()), tiny()
    rl.kernelize(rl.kernelize(model))
    assert list(model.state_dict()) == keys
    assert type(model.model.norm) is LlamaRMSNorm
    assert not runs_our_kernel(bystander.model.norm)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert swapped(twin) == swapped(model)
        assert runs_our_kernel(twin.model.norm)
        nn.init.zeros_(twin.model.norm.weight)
        assert not twin(tokens(twin)).logits.any()
        assert not runs_our_kernel(rl.restore(twin).model.norm)
    assert runs_our_kernel(model.model.norm)
    assert b"ridgeline" not in pickle.dumps(rl.restore(model))


def test_a_shallow_copy_has_its_own_settings_and_is_restored_on_its_own():
    layer, x = rl.kernelize(LlamaRMSNorm(64)), torch.ones(64)
    assert not runs_our_kernel(rl.restore(copy.copy(layer)))
    assert runs_our_kernel(layer)
    twin = copy.copy(layer)
    twin.variance_epsilon = 3.0
    assert runs_our_kernel(twin)
    torch.testing.assert_close((layer(x), twin(x)), (x, x / 2))


def test_a_data_parallel_replica_uses_its_own_weights():
    replica = rl.kernelize(LlamaRMSNorm(8))._replicate_for_data_parallel()
    replica.weight = torch.zeros(8)
    assert not replica(torch.ones(8)).any()


def test_hooks_fire_on_calls_and_not_on_the_check():
    model, fired = tiny(), []
    mlp = model.model.layers[0].mlp
    for name, layer in (("gate", mlp.gate_proj), ("mlp", mlp), ("norm", model.model.norm)):
        layer.register_forward_hook(lambda *_, name=name: fired.append(name))
    state = torch.get_rng_state()
    with torch.inference_mode():
        rl.kernelize(model)
    assert (fired, len(swapped(model))) == ([], 13)
    assert torch.equal(state, torch.get_rng_state())
    model(tokens(model))
    assert fired == ["gate", "mlp", "norm"]

    mlp.act_fn.register_forward_hook(lambda _, __, y: y * 0)
    with pytest.warns(rl.RidgelineWarning, match="activation has hooks"):
        assert not mlp(torch.ones(64)).any()


def test_the_model_may_be_moved_or_cast_afterwards(device):
    with torch.device("meta"):
        model = rl.kernelize(tiny())
    layer = model.model.norm.to_empty(device=device)
    nn.init.ones_(layer.weight)
    assert runs_our_kernel(layer.bfloat16())
    with pytest.warns(rl.RidgelineWarning, match="float64"):
        assert not runs_our_kernel(layer.double())


ORIGINAL = LlamaRMSNorm.forward


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: ORIGINAL(self, x) / self.weight * (1 + self.weight), "a norm at `div`"),
        (lambda self, x: ORIGINAL(self, x) + (x - x.detach()), "a norm at `detach`"),
        (lambda self, x: ORIGINAL(self, x) if x.any() else x, "branches on the result of `any`"),
        (lambda self, x, gate: x, "computes no RMSNorm"),
    ],
)
def test_a_changed_layer_is_left_alone_and_reported(monkeypatch, dtype, forward, cause):
    monkeypatch.setattr(LlamaRMSNorm, "forward", forward)
    model = tiny().to(dtype)
    with pytest.raises(ValueError, match=cause):
        rl.kernelize(model, use_fallback=False)
    assert not swapped(model)
    with pytest.warns(rl.RidgelineWarning, match="left 5 layer"):
        rl.kernelize(model)
    assert len(swapped(model)) == 8
    assert not any("norm" in path for path in swapped(model))
    assert cause in reason(model, "model.norm")


def test_a_kernel_that_fails_the_probe_is_left_alone(monkeypatch):
    real = blocks.norm
    monkeypatch.setattr(blocks, "norm", lambda x, norm: real(x, norm._replace(eps=1e-5)))
    with pytest.warns(rl.RidgelineWarning, match="it failed the check: output"):
        assert not swapped(rl.kernelize(LlamaRMSNorm(64)))
    assert reason(rl.kernelize(LlamaRMSNorm(64), check=False), "") == "RMSNorm, not checked"


def test_other_reasons_to_leave_a_layer_alone():
    class Custom(LlamaRMSNorm):
        def forward(self, x):
            return x

    model = tiny(hidden_act="mish")
    first = model.model.layers[0]
    first.input_layernorm = Custom(64)
    first.post_attention_layernorm.forward = wrapper = lambda x: x
    model.model.norm.double()
    with pytest.warns(rl.RidgelineWarning):
        rl.kernelize(model)
    assert "computes no RMSNorm" in reason(model, "model.layers.0.input_layernorm")
    assert "replaced its forward" in reason(model, "model.layers.0.post_attention_layernorm")
    assert "`mish` in MishActivation" in reason(model, "model.layers.0.mlp")
    assert "float64" in reason(model, "model.norm")
    assert "no kernel" in reason(model, "lm_head")
    assert "2 x  model.layers.*.mlp" in str(rl.kernel_report(model))
    assert rl.restore(model).model.layers[0].post_attention_layernorm.forward is wrapper


def test_the_report_opens_with_a_summary():
    model = rl.kernelize(tiny())
    _, summary, *_, plain = str(rl.kernel_report(model)).splitlines()
    assert summary == "Norms: 5, MLP: 2, RoPE: 2, Attention: 2, Residual: 2, Loss: 1"
    assert "x Linear" in plain
    assert "Loss: not fused" in str(rl.kernel_report(model.model))


def test_restore_reaches_under_a_later_wrapper():
    layer = rl.kernelize(LlamaRMSNorm(64))
    inner = layer.forward
    layer.forward = lambda x: inner(x)
    assert runs_our_kernel(layer)
    assert not runs_our_kernel(rl.restore(layer))


@pytest.mark.parametrize(
    ("exclude", "count"),
    [
        ("RMSNorm", 8),
        (["LlamaMLP"], 11),
        (["model.layers.0"], 8),
        (("*.input_layernorm", "model.norm"), 10),
        (["Attention", "Residual", "LinearLoss"], 7),
        ("lm_head", 12),
    ],
)
def test_exclude(exclude, count):
    model = rl.kernelize(tiny(), exclude=exclude, use_fallback=False)
    assert len(swapped(model)) == count
    assert "excluded by" in str(rl.kernel_report(model))


def test_swapping_nothing_and_misspelt_names_are_never_silent():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.warns(rl.RidgelineWarning, match="swapped nothing"):
        rl.kernelize(model)
    assert [(entry.path, entry.swapped) for entry in rl.kernel_report(model)] == [("0", False)]
    with pytest.raises(ValueError, match="swapped nothing"):
        rl.kernelize(model, use_fallback=False)
    with pytest.warns(rl.RidgelineWarning, match="'RMSNrom' matches no layer"):
        rl.kernelize(tiny(), exclude=["RMSNrom"])


@pytest.mark.long
def test_the_kernels_package_plays_no_part(monkeypatch):
    expected = swapped(rl.kernelize(tiny()))
    monkeypatch.setattr(LlamaRMSNorm, "kernel_layer_name", "RMSNorm", raising=False)
    assert swapped(rl.kernelize(tiny())) == expected
    code = """
        import sys, torch, ridgeline as rl
        rl.kernelize(torch.nn.RMSNorm(8))
        print({"kernels", "transformers"} & set(sys.modules))
    """
    assert run_python(code) == "set()\n"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"model": "llama"}, TypeError),
        ({"mode": "training"}, TypeError),
        ({"mode": rl.Mode.TRAINING | rl.Mode.INFERENCE}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"exclude": [nn.RMSNorm]}, TypeError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=f"kernelize: {next(iter(options))}: expected"):
        rl.kernelize(**{"model": nn.RMSNorm(8), **options})


def test_a_compiled_model_and_a_forward_that_was_put_back():
    model = tiny()
    model.model.norm.forward = model.model.norm.forward  # what removing Accelerate's hooks leaves
    rl.kernelize(torch.compile(model), exclude=["model.layers.0"])
    assert len(swapped(model)) == 8
    assert list(inspect.signature(model.model.norm.forward).parameters) == ["hidden_states"]
