"""Routed experts inside `kernelize`."""

import copy
import pickle
import subprocess

import peft
import pytest
import torch
from torch import nn
from transformers.integrations import moe as interface

import ridgeline as rl
from ridgeline.blocks import experts as block
from ridgeline.recipes.probing import is_probing
from ridgeline.swap.forwards import BuiltIn
from tests.integrations.transformers import ranks
from tests.support.models import reason
from tests.support.processes import environment, python_command
from tests.support.twins import batch, check_alike, compare, gradients, step, tiny, untouched

NARROW = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
DEEPSEEK = NARROW | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
DEEPSEEK |= {"first_k_dense_replace": 0}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8}
FAMILIES = {
    "qwen3_moe": NARROW | {"num_experts": 4, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": NARROW | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "granitemoe": {"num_local_experts": 4},
    "glm4_moe": DEEPSEEK,
    "deepseek_v3": DEEPSEEK | LATENT | {"v_head_dim": 16, "num_key_value_heads": 4},
}
PATH = "model.layers.0.mlp.experts"


def model_of(family="qwen3_moe", device="cpu", **options):
    model = tiny(device, family, **{"num_hidden_layers": 1} | FAMILIES[family] | options)
    for name, weight in model.named_parameters():
        if "experts" in name and "bias" in name:
            nn.init.normal_(weight, std=4)  # so that gpt-oss clamps
    return model


def layer_of(family="qwen3_moe", **options):
    return model_of(family, **options).get_submodule(PATH)


def routed(layer, tokens=40):
    torch.manual_seed(1)
    weights, ids = torch.rand(tokens, 4).topk(2)
    return layer(3 * torch.randn(tokens, 64), ids, weights)


def check_as_stock(layer):
    ours = routed(layer)
    check_alike({"y": ours}, {"y": routed(rl.restore(copy.deepcopy(layer)))})


@pytest.fixture
def runs(monkeypatch):
    """The options of each call of the op, but for the probes'."""
    found, real = [], block.moe

    def moe(*args, **options):
        found.extend([options] * (not is_probing()))
        return real(*args, **options)

    monkeypatch.setattr(block, "moe", moe)
    return found


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=[pytest.mark.slow if at > 2 else pytest.mark.long] * (at > 1))
        for at, x in enumerate(FAMILIES)
    ],
)
def test_a_step_with_the_balancing_loss(family, runs):
    def scenario(model, kernelize):
        is_balanced = family != "granitemoe"  # whose stock code fails on that
        output = kernelize(model)(**batch(), use_cache=False, output_router_logits=is_balanced)
        assert (type(output.logits) is torch.Tensor) == (kernelize is untouched)
        output.loss.backward()
        found = {"loss": output.loss.detach(), **gradients(model)}
        if getattr(output, "aux_loss", None) is not None:
            found |= {"balance": output.aux_loss, "logits": output.router_logits[0]}
        return found

    compare(scenario, model_of(family))
    assert len(runs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_step_on_a_gpu(family, runs):
    """With every expert chosen, rounding cannot change the choice."""

    def scenario(model, kernelize):
        return {k: x for k, x in step(kernelize(model), "cuda").items() if x.numel() > 8}

    compare(scenario, model_of(family, "cuda", num_experts_per_tok=4))
    assert len(runs) == (torch.cuda.get_device_capability() == (9, 0))


@pytest.mark.parametrize("name", ["eager", "batched_mm", "grouped_mm"])
def test_each_of_transformers_own_functions_is_replaced(name, runs):
    layer = rl.kernelize(layer_of("gpt_oss"))
    layer.config._experts_implementation = name
    check_as_stock(layer)
    assert [(x["interleaved"], x["limit"], x["gate_scale"], x["up_offset"]) for x in runs] == [
        (True, 7, 1.702, 1)
    ]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_probe_passes(family, device, dtype):
    layer = rl.kernelize(layer_of(family).to(device, dtype))
    assert reason(layer, "").startswith("Experts, output and gradients checked")


def test_a_function_that_the_user_chose_is_kept(monkeypatch, runs):
    layer = rl.kernelize(layer_of())
    routed(layer)
    monkeypatch.setitem(
        interface.ALL_EXPERTS_FUNCTIONS._global_mapping,
        layer.config._experts_implementation,
        lambda *_: 5,
    )
    assert routed(layer) == 5
    assert len(runs) == 1
    assert "run `<lambda>`" in reason(rl.kernelize(model_of()), PATH)


def test_changes_after_kernelize_are_followed(runs):
    layer = rl.kernelize(layer_of("gpt_oss"))
    routed(layer)
    layer.limit, layer.alpha = 2, 1.0
    check_as_stock(layer)
    assert (runs[-1]["limit"], runs[-1]["gate_scale"]) == (2, 1)
    layer = rl.kernelize(layer_of())
    layer.act_fn = nn.GELU("tanh")
    check_as_stock(layer)
    assert runs[-1]["activation"] == "gelu_tanh"
    runs.clear()
    layer.act_fn.register_forward_hook(lambda *args: args[2] + 1)
    with pytest.warns(rl.RidgelineWarning, match="activation has hooks"):
        check_as_stock(layer)
    assert not runs


@pytest.mark.parametrize(
    "gate",
    [
        lambda self, gate, up: self.act_fn(up) * gate,
        lambda self, gate, up: self.act_fn(gate).clamp(max=100) * up.clamp(-100, 100),
        lambda self, gate, up: self.act_fn(gate.clamp(max=100)) * up,
        lambda self, gate, up: self.act_fn(gate) * up * 1.001,
        lambda self, gate, up: self.act_fn(gate.half()).float() * up,
        lambda self, gate, up: nn.functional.dropout(self.act_fn(gate) * up, 1e-9),
    ],
)
def test_another_gate_is_left_alone(monkeypatch, gate):
    layer = layer_of()
    monkeypatch.setattr(type(layer), "_apply_gate", lambda self, x: gate(self, *x.chunk(2, -1)))
    with pytest.warns(rl.RidgelineWarning, match="swapped nothing"):
        assert "no gate that" in reason(rl.kernelize(layer), "")


def own_experts(loop):
    @interface.use_experts_implementation
    class Own(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.scale = 4, nn.GELU(), 1.0
            self.gate_up_proj = nn.Parameter(torch.randn(4, 48, 64) / 8)
            self.down_proj = nn.Parameter(torch.randn(4, 64, 24) / 5)

        forward = loop

    return Own(model_of().config)


def test_a_users_class_is_swapped_unless_its_own_loop_runs(runs):
    def scaled(self, x, ids, weights):
        return interface.batched_mm_experts_forward(self, x, ids, weights) * self.scale

    check_as_stock(layer := rl.kernelize(own_experts(scaled)))
    layer.config._experts_implementation, layer.scale = "eager", 2.0
    with pytest.warns(rl.RidgelineWarning, match="may compute something else"):
        check_as_stock(layer)
    assert len(runs) == 1


def test_a_gate_that_the_loop_never_calls_is_not_taken_for_its_own(monkeypatch, runs):
    layer = rl.kernelize(layer_of())
    monkeypatch.setattr(
        type(layer), "_apply_gate", lambda self, x: (y := x.chunk(2, -1))[0].relu() * y[1]
    )
    check_as_stock(layer)
    layer.config._experts_implementation = "eager"
    with pytest.warns(rl.RidgelineWarning, match="may compute something else"):
        check_as_stock(layer)
    assert [x["activation"] for x in runs] == ["relu"]


def test_the_probe_sees_a_loop_that_differs():
    def twice(self, x, ids, weights):
        halves = (self.gate_up_proj[ids] @ x[:, None, :, None])[..., 0]
        y = self.down_proj[ids] @ self._apply_gate(halves)[..., None]
        return 2 * (y[..., 0] * weights[..., None]).sum(1)

    with pytest.warns(rl.RidgelineWarning, match="failed the check"):
        rl.kernelize(own_experts(twice))


@pytest.mark.gpu
def test_the_report_says_that_float32_experts_stay_stock():
    (entry, *_) = rl.kernel_report(rl.kernelize(layer_of().cuda().float()))
    assert "the original code runs in float32" in entry.reason


def test_it_leaves_no_trace(runs):
    model = model_of()
    other = type(model)(model.config)
    before = copy.deepcopy(vars(model.config)), {*vars(model.get_submodule(PATH))}
    step(rl.kernelize(model))
    step(other)
    assert len(runs) == 1
    step(pickle.loads(pickle.dumps(model)))
    step(rl.restore(model))
    assert len(runs) == 2
    assert (vars(model.config), {*vars(model.get_submodule(PATH))}) == before
    step(rl.kernelize(model, exclude="Experts"))
    assert len(runs) == 2


@pytest.mark.long
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(is_reentrant, runs):
    def scenario(model, kernelize):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return step(kernelize(model))

    compare(scenario, model_of())
    assert len(runs) == 2


def test_autocast(runs):
    layer = layer_of(experts_implementation="eager")
    exact = routed(layer)
    with torch.autocast("cpu", torch.bfloat16):
        stock, ours = routed(layer), routed(rl.kernelize(layer))
    check_alike({"y": ours}, {"y": stock}, {"y": exact})
    assert len(runs) == 1


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("is_first", [False, True], ids=["kernelize last", "kernelize first"])
def test_lora_on_the_experts_and_beside_them(family, is_first, runs):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )

    def scenario(model, kernelize):
        model = peft.get_peft_model(kernelize(model) if is_first else model, copy.deepcopy(config))
        step(model if is_first else kernelize(model))
        return step(model, seed=1)

    assert sum("experts" in name for name in compare(scenario, model_of(family))) == 4
    assert len(runs) == 2


def adapted_block():
    """PEFT gives the experts a new class for each call."""
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    return peft.inject_adapter_in_model(config, model_of().model.layers[0].mlp)


def test_a_weight_that_each_read_computes_is_read_as_often_as_in_stock():
    layer = layer_of().eval()
    nn.utils.parametrize.register_parametrization(layer, "down_proj", nn.Dropout())
    layer.parametrizations.train()
    stock = routed(layer, tokens=2)
    check_alike({"y": routed(rl.kernelize(layer), tokens=2)}, {"y": stock})
    assert "each read computes its weights" in rl.kernel_report(layer)[0].reason


def test_lora_on_the_experts_is_recorded_once(monkeypatch, runs):
    layer, x = rl.kernelize(adapted_block()), torch.randn(2, 20, 64)
    layer(x)
    monkeypatch.setattr(BuiltIn, "_record", None)
    layer(x)
    assert len(runs) == 2


@pytest.mark.long
def test_torch_compile(compiled):
    layer, graphs = rl.kernelize(layer_of("gpt_oss")), []
    function = compiled(layer, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    check_alike({"y": routed(function)}, {"y": routed(rl.restore(copy.deepcopy(layer)))})
    assert "autograd_function_apply" in graphs[0].code


@pytest.mark.long
def test_torch_compile_with_lora_on_the_experts(compiled):
    layer, x = adapted_block(), torch.randn(2, 20, 64)
    stock = layer(x)
    check_alike({"y": torch.compile(rl.kernelize(layer), backend="eager")(x)}, {"y": stock})


def sharded_steps(rank, folder):
    """Each rank has the same batch, so the gradients are those of one process."""
    store = f"file://{folder}/rendezvous"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    calls, real = [], block.moe
    block.moe = lambda *args, **options: calls.append(is_probing()) or real(*args, **options)
    for family, is_last in (("qwen3_moe", False), ("gpt_oss", True)):
        found = step(ranks.fsdp(model_of(family), kernelize_last=is_last))
        check_alike({name: ranks.whole(x) for name, x in found.items()}, step(model_of(family)))
    assert calls.count(False) == 2
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_fsdp2(tmp_path):
    variables = environment(OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    start = "from tests.integrations.transformers.test_experts import sharded_steps; sharded_steps"
    processes = [
        subprocess.Popen(python_command(f"{start}({rank}, {str(tmp_path)!r})"), env=variables)
        for rank in range(2)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
