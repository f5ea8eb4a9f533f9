"""`kernelize` with the layers of packages."""

import copy
import pickle
import textwrap
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ridgeline as rl
from ridgeline.swap import package_probe
from tests.support.layers import FUNCTIONS, LAYERS, Residual, Scale, add
from tests.support.loopback_hub import build, package, variant, write
from tests.support.models import reason, results, swapped, tiny, wrong_eps
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("hub")

INFER, TRAIN, COMPILE, ANY = (
    rl.Mode[n] for n in ("INFERENCE", "TRAINING", "TORCH_COMPILE", "FALLBACK")
)


@pytest.fixture
def kernel(hub):
    """The package acme/k, and the list of the layers of its that have run."""
    hub.publish("acme/k", package(FUNCTIONS, {"layers.py": LAYERS}))
    return rl.get_kernel("acme/k", version=1).layers.calls


def from_hub(name):
    return rl.LayerRepository("acme/k", layer_name=name, version=1)


def ran(calls, model, *inputs):
    calls.clear()
    model(*inputs or [torch.randn(3, 24)])
    return list(calls)


def repository(forward, **members):
    """Anything with `load` serves."""
    layer = type("Layer", (nn.Module,), {"forward": forward, "can_torch_compile": True} | members)
    return SimpleNamespace(load=lambda: layer)


def scaling(**members):
    return repository(lambda self, x: self.weight * x, **members)


def marked(module, name="Any"):
    module.__class__ = kind = type(type(module).__name__, (type(module),), {})
    rl.replace_kernel_forward_from_hub(kind, name)
    return module


def chosen(mapping, model=None, **options):
    with rl.use_kernel_mapping(mapping):
        model = rl.kernelize(model or Scale(), **{"use_fallback": False} | options)
    return rl.get_kernelized_layers(model).layers[""].repo


@pytest.mark.parametrize("origin", ["hub", "local", "locked"])
def test_a_package_layer_is_checked_swapped_reported_and_restored(
    kernel, origin, project, ridgeline, device
):
    repo = from_hub("Scale")
    if origin == "local":
        repo = rl.LocalLayerRepository(rl.install_kernel("acme/k", version=1), layer_name="Scale")
    elif origin == "locked":
        ridgeline("lock", folder := project({"acme/k": 1}))
        repo = rl.LockedLayerRepository("acme/k", lockfile=folder, layer_name="Scale")
    assert {repo} == {copy.deepcopy(repo)} != {from_hub("Swish")}
    model, x = nn.Sequential(Scale(), nn.RMSNorm(24)).to(device), torch.randn(3, 24, device=device)
    rl.register_kernel_mapping({"Scale": {device: repo}})
    rl.kernelize(model, use_fallback=False)
    assert reason(model, "0") == f"{repo}, output and gradients checked"
    found = rl.get_kernelized_layers(model).layers
    assert {path: layer.repo for path, layer in found.items()} == {"0": repo, "1": None}
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert ran(kernel, twin, x) == ["Scale"]
        assert twin[0].forward.module is twin[0]
    assert ran(kernel, rl.restore(model), x) == []
    assert not rl.get_kernelized_layers(model).layers


def test_with_no_mapping_a_marked_layer_is_no_obstacle():
    model = rl.kernelize(nn.Sequential(Scale(), nn.RMSNorm(24)), use_fallback=False)
    assert (swapped(model), reason(model, "0")) == (["1"], "the mapping has no layer 'Scale'")


def test_a_pickle_loads_its_package_and_a_copy_needs_no_hub(hub, kernel, forget):
    with rl.use_kernel_mapping({"Scale": {"cpu": from_hub("Scale")}}):
        model = rl.kernelize(nn.Sequential(*(Scale() for _ in range(6))))
    hub.requests.clear()
    saved = pickle.dumps(copy.deepcopy(model))
    assert hub.requests == []
    forget()
    loaded = pickle.loads(saved)
    assert ran(rl.get_loaded_kernels()[0].module.layers.calls, loaded) == ["Scale"] * 6
    assert len(hub.requests) == 2


def test_a_second_kernelize_follows_the_mapping_of_its_time(kernel):
    model = tiny()
    with rl.use_kernel_mapping(
        {"RMSNorm": {"cpu": from_hub("Norm")}, "SiLU": {"cpu": from_hub("Swish")}}
    ):
        stock = results(model)
        rl.kernelize(model, mode=TRAIN, use_fallback=False)
    kernel.clear()
    torch.testing.assert_close(results(model), stock)
    assert sorted(kernel) == ["Norm"] * 5 + ["Swish"] * 2
    assert "which a fused kernel would skip" in reason(model, "model.layers.0.mlp")
    rl.kernelize(model, use_fallback=False)
    kernel.clear()
    torch.testing.assert_close(results(model), stock)
    assert (kernel, len(swapped(model))) == ([], 13)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x + 0, "failed the check: output"),  # right for the weights that it has
        (lambda self, x: self.weight * x * 1.02, "failed the check: output"),
        (lambda self, x: self.weight * x.clamp(max=50), "failed the check: output"),
        (lambda self, x: (self.weight * x).double(), "output: expected torch"),
        (lambda self, x: (self.weight * x).flatten(), "output: expected torch"),
        (lambda self, x: (self.weight * x, x), "another number of tensors"),
        (lambda self, x: self.weight * x.detach(), "input x gradient"),
        (lambda self, x: self.weight.detach() * x, "weight gradient"),
        (lambda self, x: (self.weight * x).detach(), "gradient"),
        (lambda self, x: x.mul_(self.weight), "input x after the call"),
        (lambda self, x: self.gain * x, "cannot be probed: AttributeError"),
    ],
)
def test_a_wrong_layer_is_left_alone(dtype, forward, cause):
    model = Scale().to(dtype)
    rl.register_kernel_mapping({"Scale": {"cpu": repository(forward)}})
    with pytest.raises(ValueError, match=cause):
        rl.kernelize(model, use_fallback=False)
    with pytest.warns(rl.RidgelineWarning, match=cause):
        assert swapped(rl.kernelize(model)) == []
    assert reason(rl.kernelize(model, check=False), "").endswith(", not checked")


def test_a_norm_with_the_wrong_eps_is_left_alone(dtype):
    with pytest.raises(ValueError, match="failed the check: output"):
        chosen({"RMSNorm": {"cpu": repository(wrong_eps)}}, tiny().model.norm.to(dtype))


class Loss(nn.Module):
    def forward(self, logits, labels):
        return functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())


class Gate(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.count = nn.Parameter(torch.tensor(2.0)), 0

    def forward(self, x, *, shift: float):
        self.count += 1
        return x * self.scale + shift


def in_float64(self, *inputs, **named):
    """The same function, with other roundings."""
    floats = [t for t in (*inputs, *self.parameters()) if t.is_floating_point()]
    members = {name: weight.double() for name, weight in self.named_parameters()}
    members |= {name: b.double() for name, b in self.named_buffers() if b.is_floating_point()}
    wide = tuple(x.double() if x.is_floating_point() else x for x in inputs)
    y = torch.func.functional_call(self, members, wide, named)
    return y if isinstance(self, Loss) else y.to(floats[0].dtype)


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(40, 7),
        lambda: nn.LayerNorm(100),
        lambda: nn.Conv2d(3, 5, 3),
        lambda: nn.BatchNorm1d(12),
        lambda: nn.Softmax(-1),
        lambda: nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)),
        Loss,
        Gate,
        Temperature,
    ],
)
def test_the_check_finds_inputs_for_many_kinds_of_layer(dtype, make):
    model = marked(make().to(dtype))
    model.register_forward_hook(lambda *_: pytest.fail("a hook fired"))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for factor, outcome in (
        (1, nullcontext()),
        (1.05, pytest.raises(ValueError, match="failed the")),
    ):

        def forward(self, *inputs, factor=factor, **named):
            return in_float64(self, *inputs, **named) * factor

        forward.__wrapped__ = type(model).forward  # for its signature
        with outcome:
            assert chosen({"Any": {"cpu": repository(forward)}}, model)
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(state, torch.get_rng_state())
    assert getattr(model, "count", 0) == 0


def test_a_layer_that_cannot_be_probed_is_not_swapped_unchecked(monkeypatch):
    class Cached(nn.Module):
        def forward(self, cache):
            return cache.keys

    mapping = {"Any": {"cpu": repository(Cached.forward)}, "Scale": {"cpu": scaling()}}
    with pytest.raises(ValueError, match=r"took none of the made-up inputs.* check=False"):
        chosen(mapping, marked(Cached()))
    assert chosen(mapping, marked(Cached()), check=False)
    monkeypatch.setattr(package_probe, "WEIGHT_LIMIT", 10)
    with pytest.raises(ValueError, match="it has 24 weights, and the limit is 10"):
        chosen(mapping)


def test_modes_are_looked_up_as_kernels_does():
    theirs = pytest.importorskip("kernels._internals.layer.repos")
    modes = [INFER, INFER | COMPILE, TRAIN, TRAIN | COMPILE, ANY]
    for subset in range(1, 32):
        repos = {mode: scaling() for bit, mode in enumerate(modes) if subset >> bit & 1}
        for mode in modes[:4]:
            expected = theirs._select_repository(
                {theirs.Mode(m.value): repo for m, repo in repos.items()},
                mode=theirs.Mode(mode.value),
            )
            with (
                nullcontext() if expected else pytest.raises(ValueError, match="no Scale for Mode")
            ):
                assert chosen({"Scale": {"cpu": repos}}, mode=mode, check=False) is expected[0]


def test_what_a_layer_supports():
    plain = {"Scale": {"cpu": scaling(can_torch_compile=False)}}
    assert chosen(plain, mode=TRAIN)
    for mode in (None, INFER | COMPILE):
        with pytest.raises(ValueError, match=r"does not support torch\.compile"):
            chosen(plain, mode=mode)
    no_backward = repository(lambda self, x: (self.weight * x).detach(), has_backward=False)
    assert chosen({"Scale": {"cpu": no_backward}}, mode=INFER)
    with pytest.raises(ValueError, match="does not support backward"):
        chosen({"Scale": {"cpu": no_backward}}, mode=TRAIN)


def test_the_narrowest_capability_range_wins(pretend_gpu):
    ranges = {(80, 89): scaling(), (75, 100): scaling(), (90, 90): scaling()}
    devices = {rl.Device("cuda", rl.CUDAProperties(*span)): repo for span, repo in ranges.items()}
    options = {"device": "cuda", "check": False}
    for capability, span in (((8, 6), (80, 89)), ((9, 0), (90, 90)), ((10, 0), (75, 100))):
        pretend_gpu(capability)
        assert chosen({"Scale": devices}, **options) is ranges[span]
    pretend_gpu((12, 0))
    with pytest.raises(ValueError, match="no Scale for capability 120"):
        chosen({"Scale": devices}, **options)
    rest, npu = scaling(), scaling()
    assert chosen({"Scale": devices | {"cuda": rest}}, **options) is rest
    amd = {rl.Device("rocm", rl.ROCMProperties(120, 120)): rest, "npu": npu}
    assert chosen({"Scale": devices | amd}, device="rocm", check=False) is rest
    assert chosen({"Scale": amd}, device="npu") is npu


def test_mappings_nest_and_threads_see_the_registered_one():
    outer, inner, seen = scaling(), scaling(), []
    rl.register_kernel_mapping({"Scale": {"cpu": {INFER: outer}, "cuda": inner}})
    with rl.use_kernel_mapping({"Scale": {"cpu": {TRAIN: inner}}}):
        assert chosen({}, mode=INFER) is inner
        thread = threading.Thread(target=lambda: seen.append(chosen({}, mode=INFER)))
        thread.start()
        thread.join()
    assert seen[0] is chosen({}, mode=INFER) is outer
    rl.register_kernel_mapping({}, inherit_mapping=False)
    for model in (Scale(), nn.RMSNorm(8)):
        with pytest.raises(ValueError, match="swapped nothing"):
            chosen({}, model, mode=INFER)


def test_each_cause_of_a_fallback_has_its_flag(hub):
    flags = rl.KernelizeFallback
    hub.publish("acme/k", build({"torch-tpu": variant()}))
    for cause, mapping in {
        flags.NO_LAYER: {},
        flags.NO_DEVICE: {"Scale": {"xpu": scaling()}},
        flags.NO_COMPATIBLE_MODE: {"Scale": {"cpu": {INFER: scaling()}}},
        flags.CANNOT_LOAD: {"Scale": {"cpu": from_hub("Scale")}},
    }.items():
        model = nn.Sequential(nn.RMSNorm(8), Scale())
        with rl.use_kernel_mapping(mapping):
            with pytest.raises(FileNotFoundError if cause == flags.CANNOT_LOAD else ValueError):
                rl.kernelize(model, use_fallback=flags.ALL & ~cause)
            assert not rl.kernel_report(model)
            with pytest.warns(rl.RidgelineWarning, match="left 1 layer"):
                assert swapped(rl.kernelize(model, use_fallback=cause)) == ["0"]


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        (scaling(__init__=lambda self: None), "no constructor"),
        (scaling(helper=lambda self: None), "no additional members.* helper"),
        (repository(lambda self, x, y: x), "number and kinds of arguments"),
        (repository(lambda self, *, x: x), "number and kinds of arguments"),
        (SimpleNamespace(load=lambda: len), "expected a subclass of torch.nn.Module"),
    ],
)
def test_purity(repo, message):
    model = nn.Sequential(nn.RMSNorm(8), Scale())
    with rl.use_kernel_mapping({"Scale": {"cpu": repo}}), pytest.raises(TypeError, match=message):
        rl.kernelize(model, check=False)
    assert not rl.kernel_report(model)


def test_conditions_exclusions_and_the_switch(monkeypatch):
    @rl.use_kernel_forward_from_hub("Scale", condition=lambda layer: len(layer.weight) > 8)
    class Wide(Scale):
        pass

    class Shifted(Scale):
        def forward(self, x):
            return super().forward(x) + 1

    rl.register_kernel_mapping({"Scale": {"cpu": scaling()}})
    model = nn.Sequential(Wide(8), Wide(9), Wide(9))
    assert swapped(rl.kernelize(model, use_fallback=False, exclude="2")) == ["1"]
    assert "condition" in reason(model, "0")
    with pytest.raises(ValueError, match="overrides the forward of Scale"):
        rl.kernelize(Shifted(), use_fallback=False, check=False)
    monkeypatch.setenv("DISABLE_KERNEL_MAPPING", "1")
    with pytest.warns(rl.RidgelineWarning, match="DISABLE_KERNEL_MAPPING"):
        assert swapped(rl.kernelize(model, use_fallback=False)) == []


def test_our_kernels_are_the_default_for_marked_layers():
    @rl.use_kernel_forward_from_hub("RMSNorm")
    class Norm(Scale):
        variance_epsilon = 1e-5

        def forward(self, x):
            return functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

    assert chosen({}, Norm()) is None
    assert chosen({"RMSNorm": {"cuda": scaling()}}, Norm()) is None
    with pytest.raises(ValueError, match=r"no RMSNorm for Mode\.TRAINING"):
        chosen({"RMSNorm": {"cpu": {INFER: scaling()}}}, Norm())
    with pytest.raises(ValueError, match="it computes no RMSNorm"):
        chosen({}, marked(nn.Linear(8, 8), "RMSNorm"))


@pytest.mark.parametrize("origin", ["hub", "local", "locked"])
def test_functions_are_swapped_for_one_owner(kernel, origin, project, ridgeline, compiled):
    repo = rl.FuncRepository("acme/k", func_name="add", version=1)
    if origin == "local":
        repo = rl.LocalFuncRepository(rl.install_kernel("acme/k", version=1), func_name="add")
    elif origin == "locked":
        ridgeline("lock", folder := project({"acme/k": 1}))
        repo = rl.LockedFuncRepository("acme/k", lockfile=folder, func_name="add")
    model, bystander = nn.Sequential(Residual()), Residual()
    with rl.use_kernel_mapping({"add": {"cpu": repo}}):
        assert swapped(rl.kernelize(model, use_fallback=False)) == ["0.add"]
    assert rl.get_kernelized_layers(model).funcs["0", "add"].repo == repo
    twins = (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        compiled(model, backend="eager"),
    )
    for twin in (model, *twins):
        assert ran(kernel, twin) == ["add"]
    assert ran(kernel, bystander) == ran(kernel, add, 1, 2) == ran(kernel, rl.restore(model)) == []
    assert ran(kernel, twins[2]) == []


@pytest.mark.parametrize("owner_marks", ["kernels", "ridgeline"])
@pytest.mark.parametrize("function_marks", ["kernels", "ridgeline"])
def test_marks_of_the_real_package_are_honoured(kernel, function_marks, owner_marks):
    library, owners = pytest.importorskip(function_marks), pytest.importorskip(owner_marks)

    @library.use_kernel_forward_from_hub("add")
    def plus(a, b):
        return a + b

    @library.use_kernel_forward_from_hub("Swish", condition=lambda layer: layer.training)
    class Swish(nn.Module):
        def forward(self, x):
            return functional.silu(x)

    @owners.use_kernelized_func(plus)
    class Twice(nn.Module):
        def forward(self, x):
            return plus(x, x)

    model = nn.Sequential(Twice(), Swish(), Swish().eval())
    function = rl.FuncRepository("acme/k", func_name="add", version=1)
    with rl.use_kernel_mapping({"add": {"cpu": function}, "Swish": {"cpu": from_hub("Swish")}}):
        rl.kernelize(model, use_fallback=False)
    assert ran(kernel, model) == ["add", "Swish"]
    assert ran(kernel, rl.restore(model)) == []


SWAP_LLAMA = """
import ridgeline as rl
from tests.support.models import swapped, tiny, tokens
def from_hub(name):
    return {"cpu": rl.LayerRepository("acme/k", layer_name=name, version=1)}
model = tiny()
print(swapped(rl.kernelize(model, use_fallback=False)))
rl.register_kernel_mapping({"RMSNorm": from_hub("Norm"), "SiLU": from_hub("Swish")})
print(swapped(rl.kernelize(model, mode=rl.Mode.TRAINING, use_fallback=False)))
"""


@pytest.mark.long
@pytest.mark.parametrize("peer", ["absent", "0.16"])
def test_the_same_layers_are_swapped_beside_any_kernels(kernel, request, capsys, peer):
    exec(SWAP_LLAMA, {})  # here, kernels 0.19 is installed
    expected = capsys.readouterr().out
    assert expected.count("model.") == 20
    before, after = (
        "from tests.support import hiding; hiding.hide_kernels()",
        "assert 'kernels' not in sys.modules",
    )
    if peer == "0.16":
        before = f"sys.path.insert(0, {str(request.getfixturevalue('old_kernels'))!r})"
        after = textwrap.dedent("""
            rl.register_kernel_mapping({"rotary_pos_emb": from_hub("Rotary")})
            rl.kernelize(model, mode=rl.Mode.TRAINING, use_fallback=False)
            calls = rl.get_loaded_kernels()[0].module.layers.calls
            calls.clear()
            model(tokens(model))
            assert calls.count("Rotary") == 2, calls
        """)
    assert run_python(f"import sys\n{before}\n{SWAP_LLAMA}\n{after}") == expected


def test_an_empty_mapping_and_a_misspelt_name_are_never_silent():
    with rl.use_kernel_mapping({}, inherit_mapping=False):
        with pytest.warns(rl.RidgelineWarning, match="swapped nothing"):
            assert reason(rl.kernelize(tiny()), "model.norm") == "not in the mapping"
        with pytest.raises(ValueError, match="swapped nothing"):
            rl.kernelize(tiny(), use_fallback=False)
    with pytest.raises(ValueError, match="no layer marked 'Scael', but it has 'Scale'"):
        chosen({"Scael": {"cpu": scaling()}})
    rl.register_kernel_mapping({"RMSNrom": {"cpu": scaling()}})
    with pytest.warns(rl.RidgelineWarning, match="no layer marked 'RMSNrom', but it has 'RMSNorm'"):
        rl.kernelize(tiny())


def test_a_package_without_the_layer_and_an_untrusted_one(hub, kernel, tmp_path):
    with pytest.raises(ValueError, match="no layer 'Scael'; it has Norm, Rotary, Scale, Swish"):
        chosen({"Scale": {"cpu": from_hub("Scael")}})
    bare = rl.LocalLayerRepository(write(tmp_path / "bare", variant()), layer_name="Scale")
    with pytest.raises(ValueError, match="no layer 'Scale'; it has none"):
        chosen({"Scale": {"cpu": bare}})
    hub.publish("upstart/k", package())
    stranger = rl.LayerRepository("upstart/k", layer_name="Scale", version=1)
    with pytest.raises(ValueError, match="trusted publisher"):
        chosen({"Scale": {"cpu": stranger}}, use_fallback=rl.KernelizeFallback.ALL)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: rl.register_kernel_mapping([]), TypeError),
        (lambda: rl.register_kernel_mapping({Scale: {}}), TypeError),
        (lambda: rl.register_kernel_mapping({"Scale": scaling()}), TypeError),
        (lambda: rl.register_kernel_mapping({"Scale": {"gpu": scaling()}}), ValueError),
        (lambda: rl.use_kernel_mapping({"Scale": {"cpu": "acme/k"}}), TypeError),
        (lambda: rl.use_kernel_mapping({"Scale": {"cpu": {INFER | TRAIN: scaling()}}}), ValueError),
        (lambda: rl.Device("cpu", rl.CUDAProperties(80, 90)), ValueError),
        (lambda: rl.CUDAProperties(90, 80), ValueError),
        (lambda: rl.CUDAProperties(8.0, 9.0), TypeError),
        (lambda: rl.LayerRepository("acme/k", layer_name="Scale"), ValueError),
        (lambda: rl.LayerRepository("acme/k", layer_name=Scale, version=1), TypeError),
        (lambda: rl.use_kernel_forward_from_hub(Scale), TypeError),
        (lambda: rl.use_kernel_func_from_hub("add")(3), TypeError),
        (lambda: rl.use_kernelized_func(len), ValueError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error, match="expected") as raised:
        call()
    assert isinstance(raised.value, rl.RidgelineError)


@pytest.mark.parametrize("has_bias", [False, True])
def test_an_mlp_is_checked_with_the_projections_that_it_has(has_bias):
    def fused(self, x):
        gate, up = (functional.linear(x, p.weight) for p in (self.gate_proj, self.up_proj))
        return functional.linear(functional.silu(gate) * up, self.down_proj.weight)

    with pytest.raises(ValueError, match="failed the check") if has_bias else nullcontext():
        mlp = tiny(mlp_bias=has_bias).model.layers[0].mlp
        assert chosen({"SwiGLUMLP": {"cpu": repository(fused)}}, mlp)


def test_swapped_layers_and_functions_compile_with_checkpoints(hub, compiled):
    quiet = FUNCTIONS.replace('layers.calls.append("add")', "").replace("b + a", "b + a + 1")
    hub.publish("acme/k", package(quiet, {"layers.py": LAYERS.replace("calls.append", "")}))
    function = rl.FuncRepository("acme/k", func_name="add", version=1)
    with rl.use_kernel_mapping({"add": {"cpu": function}, "Scale": {"cpu": from_hub("Scale")}}):
        model = rl.kernelize(nn.Sequential(Scale(), Residual()), check=False, use_fallback=False)
    run = compiled(lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager")
    y = run(x := torch.randn(3, 24, requires_grad=True))
    torch.testing.assert_close(y, x + x.sin() + 1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 1 + x.cos())


class Dropping(Scale):
    def forward(self, x):
        return functional.dropout(x * self.weight, 0.01, self.training)


class Rough(Scale):
    def forward(self, x):
        return (
            (x * self.weight + 1e5).float() - 1e5 if x.dtype != torch.float64 else x * self.weight
        )


class Clamping(Scale):
    def forward(self, x):
        return x.clamp(max=5000) * self.weight


class Doubling(Scale):
    def forward(self, x):
        return x * self.weight * (1 + self.training)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Dropping, "cannot be probed: the original is random in training mode"),
        (Rough, "cannot be probed: the original's own error"),
        (Clamping, "failed the check"),
        (Doubling, "failed the check"),
    ],
)
def test_what_an_original_does_beyond_the_package_is_never_lost(kind, cause, is_training):
    model, state = marked(kind().train(is_training)), torch.get_rng_state()
    with pytest.raises(ValueError, match=cause):
        chosen({"Any": {"cpu": scaling()}}, model, mode=INFER)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("change", ["hook", "member", "class"])
def test_a_package_does_not_pass_over_what_changes_later(monkeypatch, change):
    def fused(self, x):
        gate, up = (functional.linear(x, p.weight) for p in (self.gate_proj, self.up_proj))
        return functional.linear(functional.silu(gate) * up, self.down_proj.weight)

    mlp, x = tiny().model.layers[0].mlp, torch.randn(3, 64)
    assert chosen({"SwiGLUMLP": {"cpu": repository(fused)}}, mlp)
    if change == "hook":
        mlp.up_proj.register_forward_hook(lambda _, __, y: 2 * y)
    elif change == "member":
        mlp.act_fn = nn.Tanh()
    else:
        monkeypatch.setattr(type(mlp.act_fn), "forward", lambda _, x: x)
    with pytest.warns(rl.RidgelineWarning, match="runs its original code"):
        assert torch.equal(mlp(x), type(mlp).forward(mlp, x))


def test_a_false_condition_is_no_failure():
    @rl.use_kernel_forward_from_hub("Scale", condition=lambda layer: False)
    class Never(Scale):
        pass

    with rl.use_kernel_mapping({"Scale": {"cpu": scaling()}}):
        assert not swapped(rl.kernelize(Never(), use_fallback=False))
