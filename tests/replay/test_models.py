"""A replayed layer launches what the layer itself does, so their results have the same bits."""

import math

import peft
import pytest
import torch
import transformers

import ridgeline as rl
from ridgeline.replay import warmth
from tests.support.replays import replayed_nodes
from tests.support.twins import DTYPES, batch, gradients, tiny

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DROPOUT = {"attn_pdrop": 0.1, "resid_pdrop": 0.1}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def model_of(device, family="llama", **options):
    return rl.kernelize(tiny(device, family, **options).to(DTYPES[device]), check=False)


def check_same(replays, model, nodes=2, inputs=batch, casts=False, slack=0, **options):
    """Two steps, on other tokens than the trace's, whose gradients add up."""
    device, found = model.device.type, []
    for is_on in (False, True):
        replays(is_on)
        model.zero_grad()
        torch.manual_seed(0)
        for seed in range(2):
            with torch.autocast(device, torch.bfloat16, casts):
                loss = model(**inputs(device, seed), **{"use_cache": False} | options).loss
            assert replayed_nodes(loss) == nodes * is_on
            loss.backward()
        found.append({"loss": loss, "next": torch.rand(1, device=device), **gradients(model)})
    largest = max(float(x.detach().abs().max()) for name, x in found[0].items() if "." in name)
    torch.testing.assert_close(*found, rtol=0, atol=slack * largest)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("gpt2", DROPOUT),
        long("gemma3_text", {}),
        long("qwen3_moe", EXPERTS),
        long("gemma2", {"attn_implementation": "eager"}),
    ],
)
def test_a_decoder_layer_is_one_node(replays, device, family, options):
    check_same(replays, model_of(device, family, **options))


def padded(device, seed):
    inputs = batch(device, seed)
    mask = torch.ones_like(inputs["labels"])
    mask[0, -3:] = 0
    inputs["labels"][0, -3:] = -100
    return {**inputs, "attention_mask": mask}


@pytest.mark.long
def test_padding_is_still_skipped(replays, device):
    check_same(replays, model_of(device), inputs=padded)


@pytest.mark.long
def test_an_encoder_layer_with_dropout_and_padding_is_one_node(replays, device):
    config = tiny(device, "bert").config
    model = transformers.AutoModelForMaskedLM.from_config(config).to(device, DTYPES[device])
    slack = 0.01 * (device == "cuda")  # cuDNN's backward with a mask does not repeat its last bits
    check_same(replays, rl.kernelize(model.train(), check=False), inputs=padded, slack=slack)


@pytest.mark.parametrize("family", ["llama", long("gpt2"), long("gemma3_text")])
def test_under_autocast(replays, device, family):
    check_same(replays, rl.kernelize(tiny(device, family), check=False), casts=True)


def test_under_autocast_the_norms_do_the_casts_around_them(replays):
    model, inputs, counts = rl.kernelize(tiny("cpu"), check=False), batch("cpu"), []
    size = inputs["labels"].numel() * model.config.hidden_size
    for is_on in (False, True, True):
        replays(is_on)
        with torch.profiler.profile(record_shapes=True) as profile:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(**inputs, use_cache=False).loss
            loss.backward()
        casts = [x.input_shapes[0] for x in profile.events() if x.name == "aten::_to_copy"]
        counts.append(sum(math.prod(shape) == size for shape in casts))
    assert counts[2] <= counts[0] - 2 * model.config.num_hidden_layers


def test_a_cache_cuts_the_layer_in_two(replays, device):
    check_same(replays, model_of(device), nodes=4, use_cache=True)


@pytest.mark.long
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_lora_with_dropout_under_checkpointing(replays, device, is_reentrant):
    config = peft.LoraConfig(
        r=8, lora_dropout=0.1, init_lora_weights=False, target_modules="all-linear"
    )
    model = peft.get_peft_model(model_of(device), config).train()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model.enable_input_require_grads()
    check_same(replays, model, nodes=0 if is_reentrant else 2)


@pytest.mark.long
def test_an_adapter_that_is_switched_between_calls_is_seen(replays, device):
    config = peft.LoraConfig(r=8, init_lora_weights=False, target_modules="all-linear")
    model = peft.get_peft_model(model_of(device), config)

    @torch.no_grad()
    def logits():
        found = [model(**batch(device), use_cache=False).logits]
        with model.disable_adapter():
            found.append(model(**batch(device), use_cache=False).logits)
        with peft.helpers.rescale_adapter_scale(model, 3):
            return [*found, model(**batch(device), use_cache=False).logits]

    replayed = logits()
    replays(False)
    torch.testing.assert_close(replayed, logits(), rtol=0, atol=0)


def test_by_default_a_layer_is_replayed_once_its_shape_has_come_back(device):
    model, counts = model_of(device), []
    for _ in range(warmth.CALLS_BEFORE_REPLAY):
        counts.append(replayed_nodes(model(**batch(device), use_cache=False).loss))
    assert (counts[0], counts[-1]) == (0, 2)
