import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ridgeline.integrations.linears import linear_of


def adapted(base=None, **options):
    model = nn.Sequential(base or nn.Linear(64, 24))
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, model)[0]


def check(module):
    x, record = torch.randn(2, 5, 64), linear_of(module)
    torch.manual_seed(0)
    expected = module(x)
    torch.manual_seed(0)
    torch.testing.assert_close(record.forward(x), expected)
    return record


@pytest.mark.parametrize(
    "options",
    [{}, {"use_rslora": True, "r": 3}, {"lora_bias": True, "lora_alpha": 3}, {"lora_dropout": 0.3}],
)
def test_the_record_computes_what_the_module_does(options):
    assert len(check(layer := adapted(**options)).adapters) == 1
    assert check(layer.eval()).adapters[0].dropout == 0
    assert check(layer.base_layer).weight is layer.base_layer.weight


def test_a_transposed_weight():
    check(adapted(Conv1D(24, 64), fan_in_fan_out=True))


def test_the_record_follows_the_adapters():
    model = nn.Sequential(layer := adapted())
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False, r=2)
    peft.inject_adapter_in_model(config, model, "other")
    for names in (["other"], ["default", "other"], []):
        layer.set_adapter(names)
        assert len(check(layer).adapters) == len(names)
    layer.set_adapter("other")
    layer.merge()
    assert not check(layer).adapters
    layer.enable_adapters(False)
    assert linear_of(layer) is None  # the call has to unmerge it
    layer.unmerge()
    assert not check(layer).adapters


@pytest.mark.parametrize(
    "part", ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"]
)
def test_a_hook_on_any_part_leaves_no_record(part):
    layer = adapted()
    with layer.get_submodule(part).register_forward_hook(lambda *_: None):
        assert linear_of(layer) is None
    check(layer)


def test_what_the_record_does_not_express():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 24))
    for module in (adapted(use_dora=True), adapted(Doubled(64, 24)), normed, nn.ReLU()):
        assert linear_of(module) is None
