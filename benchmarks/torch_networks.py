"""The networks of flax_networks.py in PyTorch, with the same names and arguments."""

import itertools

import torch
from torch import nn


def create_conv_and_norm(
    channels: int, features: int, size: int = 3, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(channels, features, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(features)]


def create_head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


class Vgg(nn.Sequential):
    def __init__(self, classes: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        for channels, features in itertools.pairwise((3, *widths)):
            self.extend([*create_conv_and_norm(channels, features), nn.ReLU(True)])
            self.extend([*create_conv_and_norm(features, features), nn.ReLU(True)])
            self.append(nn.MaxPool2d(2))
        self.extend(create_head(widths[-1], classes))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        stride = 1 if channels == features else 2
        self.main = nn.Sequential(
            *create_conv_and_norm(channels, features, stride=stride),
            nn.ReLU(True),
            *create_conv_and_norm(features, features),
        )
        self.shortcut = nn.Sequential()
        if stride == 2:
            self.shortcut.extend(create_conv_and_norm(channels, features, 1, 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.main(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Sequential):
    def __init__(
        self, classes: int, widths: tuple[int, ...], depth: int, has_imagenet_stem: bool = False
    ) -> None:
        super().__init__()
        if has_imagenet_stem:
            self.extend([*create_conv_and_norm(3, widths[0], 7, 2), nn.ReLU(True)])
            self.append(nn.MaxPool2d(3, 2, 1))
        else:
            self.extend([*create_conv_and_norm(3, widths[0]), nn.ReLU(True)])
        for channels, features in itertools.pairwise((widths[0], *widths)):
            self.append(ResidualBlock(channels, features))
            self.extend([ResidualBlock(features, features) for _ in range(depth - 1)])
        self.extend(create_head(widths[-1], classes))


class MobileNet(nn.Sequential):
    def __init__(self, classes: int, widths: tuple[int, ...]) -> None:
        super().__init__(*create_conv_and_norm(3, widths[0]), nn.ReLU(True))
        for channels, features in itertools.pairwise(widths):
            stride = 2 if features > channels > widths[0] else 1
            self.extend(create_conv_and_norm(channels, channels, stride=stride, groups=channels))
            self.append(nn.ReLU(True))
            self.extend([*create_conv_and_norm(channels, features, 1), nn.ReLU(True)])
        self.extend(create_head(widths[-1], classes))


class Transformer(nn.Module):
    def __init__(self, classes: int, size: int, depth: int) -> None:
        super().__init__()
        block = nn.TransformerEncoderLayer(
            size, 4, 4 * size, 0.0, batch_first=True, norm_first=True
        )
        self.stem = nn.Conv2d(3, size, 4, 4)
        self.body = nn.TransformerEncoder(block, depth, enable_nested_tensor=False)
        self.head = nn.Linear(size, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x).flatten(2).transpose(1, 2)).mean(1))
