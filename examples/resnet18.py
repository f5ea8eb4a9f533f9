"""A pretrained ResNet-18 with each batch norm, residual and ReLU in a convolution's epilogue.

    python examples/resnet18.py [IMAGE ...] [--weights FILE] [--device cpu] [--dtype float32]

It prints each image's ImageNet class, by stock PyTorch in float32 and by Ridgeline. With no images
it draws some patterns. It needs PyTorch and safetensors, and Pillow to read images.
"""

import argparse
from pathlib import Path

import numpy
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

import ridgeline as rl

REPO, SIDE = "timm/resnet18.a1_in1k", 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Stock PyTorch, with the names that timm's and torchvision's weights have."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def blocks(self) -> list[Block]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        for block in self.blocks():
            x = block(x)
        return self.fc(x.mean((2, 3)))


@rl.epilogue
def finish(acc, scale, shift, residual, has_relu):
    y = acc * scale + shift
    if residual is not None:
        y = y + residual
    return rl.math.relu(y) if has_relu else y


class FusedConv:
    """A convolution and its batch norm, which in inference is a scale and a shift a channel."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, dtype: torch.dtype) -> None:
        self.weight = conv.weight.detach().to(dtype, memory_format=torch.channels_last)
        self.window = {"stride": conv.stride, "padding": conv.padding}
        # These stay in float32, as the accumulator is.
        scale = norm.weight.detach() * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias.detach() - norm.running_mean * scale
        self.scale, self.shift = scale[:, None, None], shift[:, None, None]

    def __call__(self, x: Tensor, residual: Tensor | None = None, has_relu: bool = True) -> Tensor:
        args = self.scale, self.shift, residual, has_relu
        return rl.conv2d(x, self.weight, **self.window, epilogue=finish, args=args)


class FusedBlock:
    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        self.first = FusedConv(block.conv1, block.bn1, dtype)
        self.second = FusedConv(block.conv2, block.bn2, dtype)
        self.shortcut = FusedConv(*block.downsample, dtype) if block.downsample else None

    def __call__(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x, has_relu=False) if self.shortcut else x
        return self.second(self.first(x), residual)


class FusedResNet18:
    def __init__(self, model: ResNet18, dtype: torch.dtype) -> None:
        self.dtype, self.fc = dtype, model.fc
        self.stem = FusedConv(model.conv1, model.bn1, dtype)
        self.blocks = [FusedBlock(block, dtype) for block in model.blocks()]

    def __call__(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.stem(x.to(self.dtype)), 3, 2, 1)
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean((2, 3), dtype=torch.float32))


def read_image(path: Path) -> Tensor:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        square = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE))
    return torch.from_numpy(numpy.array(square)).permute(2, 0, 1) / 255


def patterns(count: int, side: int = SIDE) -> Tensor:
    """Plaids in random colours, from coarse to fine."""
    generator, steps = torch.Generator().manual_seed(0), torch.linspace(0, 1, side)
    pixels = torch.cartesian_prod(steps, steps)
    frequencies = torch.logspace(1, 2, count)[:, None, None]
    waves = (pixels @ (frequencies * torch.randn(count, 2, 3, generator=generator))).sin()
    colours = (waves @ torch.randn(count, 3, 3, generator=generator)).sigmoid()
    return colours.mT.reshape(count, 3, side, side)


def normalized(images: Tensor) -> Tensor:
    mean, deviation = (torch.tensor(values)[:, None, None] for values in (MEAN, DEVIATION))
    return (images - mean) / deviation


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="*", type=Path)
    parser.add_argument("--weights", type=Path, help=f"a .safetensors file, in place of {REPO}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    options = parser.parse_args()
    for path in filter(None, [*options.images, options.weights]):
        if not path.is_file():
            parser.error(f"{path} is not a file")

    stock = ResNet18().to(options.device).eval()
    stock.load_state_dict(load_file(options.weights or hf_hub_download(REPO, "model.safetensors")))
    fused = FusedResNet18(stock, getattr(torch, options.dtype))

    images = torch.stack([*map(read_image, options.images)]) if options.images else patterns(8)
    x = normalized(images).to(options.device)
    expected, found = stock(x), fused(x)
    names = options.images or [f"pattern {number}" for number in range(len(x))]
    for name, theirs, ours in zip(names, expected.argmax(1), found.argmax(1), strict=True):
        print(f"{name}: class {int(theirs)} by PyTorch, {int(ours)} by Ridgeline")
    print(f"The logits differ by at most {(found - expected).abs().max():.2g}")


if __name__ == "__main__":
    main()
