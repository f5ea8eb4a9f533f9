"""A cast that is folded into a norm changes nothing that the layer's code could see."""

import pytest
import torch
from torch import nn

import ridgeline as rl


class Layer(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.norm, self.first, self.second = nn.RMSNorm(44), nn.Linear(44, 44), nn.Linear(44, 44)
        self.ending = ending

    def forward(self, x):
        total = x + self.first(x)
        normed = self.norm(total)
        if self.ending == "a slice":
            return total, normed[0, -1].to(torch.bfloat16)
        y = self.second(normed)
        if self.ending == "its input is turned":
            return total.transpose_(0, 1), y
        return (normed if self.ending == "it is returned too" else total), y


@pytest.mark.parametrize("ending", ["a slice", "its input is turned", "it is returned too"])
def test_the_results_keep_their_values_and_their_memory(replays, device, ending):
    layers = rl.kernelize(nn.ModuleList([Layer(ending), Layer(ending)]).to(device), check=False)
    x, found = torch.randn(3, 6, 44, device=device), []
    for is_on in (False, True):
        replays(is_on)
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            found.append([(y, y.untyped_storage().nbytes()) for y in layers[0](x)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
