"""Inception-V3 (Szegedy et al. 2016) for inference, and a miniature of it."""

import torch
from torch import Tensor, nn


class Branches(nn.ModuleList):
    """Runs each on the same input, and joins their channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


class ChannelScaling(nn.Module):
    """What torchvision puts before its trained Inception-V3: each colour is scaled and shifted on its own."""

    def forward(self, x: Tensor) -> Tensor:
        means, deviations = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, to be made 0.5
        colours = [x[:, c].unsqueeze(1) * (2 * deviations[c]) + (2 * means[c] - 1) for c in range(3)]
        return torch.cat(colours, dim=1)


def _conv(
    inputs: int, outputs: int, kernel: int | tuple[int, int] = 1, stride: int = 1, pad: bool = True
) -> nn.Module:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (height // 2, width // 2) if pad and stride == 1 else (0, 0)
    convolution = nn.Conv2d(inputs, outputs, (height, width), stride, padding, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, eps=1e-3), nn.ReLU())


def _tower(inputs: int, *layers: tuple) -> nn.Sequential:
    """Each layer is `_conv`'s arguments from `outputs` on."""
    widths = [inputs, *(layer[0] for layer in layers)]
    return nn.Sequential(*(_conv(width, *layer) for width, layer in zip(widths, layers, strict=False)))


def _pooled(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(3, 1, 1), _conv(inputs, outputs))


def _grid_35(inputs: int, pooled: int, unit: int = 16) -> nn.Module:
    wide, deep = (
        _tower(inputs, (3 * unit,), (4 * unit, 5)),
        _tower(inputs, (4 * unit,), (6 * unit, 3), (6 * unit, 3)),
    )
    return Branches([_conv(inputs, 4 * unit), wide, deep, _pooled(inputs, pooled)])


def _grid_17(width: int) -> nn.Module:
    row, column = (1, 7), (7, 1)
    once = _tower(768, (width,), (width, row), (192, column))
    twice = _tower(768, (width,), (width, column), (width, row), (width, column), (192, row))
    return Branches([_conv(768, 192), once, twice, _pooled(768, 192)])


def _grid_8(inputs: int) -> nn.Module:
    def forked(tower: nn.Module) -> nn.Module:
        return nn.Sequential(tower, Branches([_conv(384, 384, (1, 3)), _conv(384, 384, (3, 1))]))

    towers = _tower(inputs, (384,)), _tower(inputs, (448,), (384, 3))
    return Branches([_conv(inputs, 320), *map(forked, towers), _pooled(inputs, 192)])


def _classifier(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


def inception_v3() -> nn.Module:
    """For images of 299 by 299."""
    seven = _tower(768, (192,), (192, (1, 7)), (192, (7, 1)), (192, 3, 2))
    return nn.Sequential(
        _tower(3, (32, 3, 2), (32, 3, 1, False), (64, 3)),
        nn.MaxPool2d(3, 2),
        _tower(64, (80,), (192, 3, 1, False)),
        nn.MaxPool2d(3, 2),
        *(_grid_35(inputs, pooled) for inputs, pooled in ((192, 32), (256, 64), (288, 64))),
        Branches([_conv(288, 384, 3, 2), _tower(288, (64,), (96, 3), (96, 3, 2)), nn.MaxPool2d(3, 2)]),
        *map(_grid_17, (128, 160, 160, 192)),
        Branches([_tower(768, (192,), (320, 3, 2)), seven, nn.MaxPool2d(3, 2)]),
        *map(_grid_8, (1280, 2048)),
        *_classifier(2048, 1000),
    )


def miniature() -> nn.Module:
    return nn.Sequential(_conv(3, 16, 3, 2), _grid_35(16, 8, unit=4), *_classifier(64, 10))
