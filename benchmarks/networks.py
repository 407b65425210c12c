"""Seven published networks in plain torch, each written in one of the styles that public code uses."""

import torch
import torch.nn.functional as F
from torch import nn

from stegfast import filters


def conv_norm(inputs, outputs, size=3, stride=1, bias=True):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias), nn.BatchNorm2d(outputs)
    )


class SRBlock(nn.Module):
    def __init__(self, inputs, outputs, pooled):
        super().__init__()
        self.body = nn.Sequential(conv_norm(inputs, outputs), nn.ReLU(), conv_norm(outputs, outputs))
        self.pool = nn.AvgPool2d(3, 2, 1) if pooled else nn.Identity()
        self.skip = conv_norm(inputs, outputs, 1, 2) if pooled else nn.Identity()

    def forward(self, x):
        return torch.add(self.skip(x), self.pool(self.body(x)))


class SRNet(nn.Sequential):
    """Nested containers."""

    def __init__(self):
        super().__init__(
            *(conv_norm(1, 64), nn.ReLU(), conv_norm(64, 16), nn.ReLU()),
            *(SRBlock(16, 16, False) for _ in range(5)),
            *(SRBlock(*widths, True) for widths in ((16, 16), (16, 64), (64, 128), (128, 256))),
            *(conv_norm(256, 512), nn.ReLU(), conv_norm(512, 512)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 2)),
        )


class XuNet(nn.Module):
    """A filter in a buffer, and activations as functions."""

    def __init__(self):
        super().__init__()
        self.register_buffer("square", filters.srm()[25:26])
        shapes = [(1, 8, 5), (8, 16, 5), (16, 32, 1), (32, 64, 1), (64, 128, 1)]
        self.convs = nn.ModuleList(nn.Conv2d(*shape, padding=shape[2] // 2, bias=False) for shape in shapes)
        self.norms = nn.ModuleList(nn.BatchNorm2d(shape[1]) for shape in shapes)
        self.linear = nn.Linear(128, 2)

    def forward(self, x):
        x = F.conv2d(x, self.square, padding=2)
        for i, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = norm(torch.abs(conv(x)) if i == 0 else conv(x))
            x = torch.tanh(x) if i < 2 else F.relu(x)
            x = F.avg_pool2d(x, 5, 2, 2) if i < 4 else F.adaptive_avg_pool2d(x, 1)
        return self.linear(x.view(x.size(0), -1))


class YeNet(nn.Module):
    """No padding and no BatchNorm. The original takes only 256x256; this one averages its last map.

    Under 190 pixels nothing would be left of an image, so `padded` keeps the sizes of the later layers.
    """

    def __init__(self, padded=False):
        super().__init__()
        self.srm, self.srm_bias = nn.Parameter(filters.srm(False)), nn.Parameter(torch.zeros(30))
        self.tlu = nn.Hardtanh(-3, 3, inplace=True)

        def conv(inputs, outputs, size, stride=1):
            layer = nn.Conv2d(inputs, outputs, size, stride, size // 2 * padded)
            nn.init.kaiming_normal_(layer.weight)
            return layer, nn.ReLU(inplace=True)

        self.body = nn.Sequential(
            *(*conv(30, 30, 3), *conv(30, 30, 3), *conv(30, 30, 3), nn.AvgPool2d(2)),
            *(layer for inputs in (30, 32, 32) for layer in (*conv(inputs, 32, 5), nn.AvgPool2d(3, 2))),
            *(*conv(32, 16, 3), *conv(16, 16, 3, 3), nn.AdaptiveAvgPool2d(3)),
        )
        self.linear = nn.Linear(144, 2)

    def forward(self, x):
        x = self.body(self.tlu(F.conv2d(x, self.srm, self.srm_bias)))
        return self.linear(x.reshape(len(x), -1))


class YedroudjNet(nn.Module):
    """Filters under `no_grad`, and activations as methods."""

    def __init__(self):
        super().__init__()
        self.srm = nn.Conv2d(1, 30, 5, padding=2, bias=False).requires_grad_(False)
        self.srm.weight.copy_(filters.srm(False))
        self.first, self.first_norm = nn.Conv2d(30, 30, 5, padding=2, bias=False), nn.BatchNorm2d(30)
        self.second = conv_norm(30, 30, 5, bias=False)
        self.later = nn.ModuleList(
            conv_norm(*widths, bias=False) for widths in ((30, 32), (32, 64), (64, 128))
        )
        self.pool = nn.AvgPool2d(5, 2, 2)
        self.head = nn.Sequential(
            nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 2)
        )

    def forward(self, x):
        with torch.no_grad():
            x = self.srm(x)
        x = self.first_norm(self.first(x).abs()).clamp(-3, 3)
        x = self.second(x).clamp(min=-2, max=2)
        for block in self.later:
            x = block(self.pool(x)).relu()
        return self.head(x.mean((2, 3)))


class ZhuNet(nn.Module):
    """Two banks of filters joined by `cat`, and a skip by `+=`."""

    def __init__(self):
        super().__init__()
        srm = filters.srm(False)
        self.small, self.large = nn.Parameter(srm[:25, :, 1:4, 1:4].clone()), nn.Parameter(srm[25:].clone())
        self.depthwise = nn.ModuleList(nn.Conv2d(30, 60, 3, padding=1, groups=30) for _ in range(2))
        self.pointwise = nn.ModuleList(conv_norm(60, 30, 1) for _ in range(2))
        self.later = nn.ModuleList(conv_norm(*widths) for widths in ((30, 32), (32, 32), (32, 64), (64, 128)))
        self.head = nn.Sequential(nn.Linear(128 * 21, 1024), nn.ReLU(), nn.Linear(1024, 2))

    def forward(self, x):
        x = torch.cat([F.conv2d(x, self.small, padding=1), F.conv2d(x, self.large, padding=2)], 1)
        out = F.relu(self.pointwise[0](self.depthwise[0](x).abs()))
        out = self.pointwise[1](self.depthwise[1](out))
        out += x
        out = F.relu(out)
        for i, block in enumerate(self.later):
            out = F.relu(block(F.avg_pool2d(out, 5, 2, 2) if i else out))
        return self.head(torch.cat([F.adaptive_avg_pool2d(out, n).flatten(1) for n in (4, 2, 1)], 1))


class GBRASNet(nn.Module):
    """A port from Keras: padding by name, and the activation before each BatchNorm."""

    def __init__(self):
        super().__init__()

        def conv(inputs, outputs, size=3):
            return (
                nn.Conv2d(inputs, outputs, size, padding="same"),
                nn.ELU(),
                nn.BatchNorm2d(outputs, 1e-3, 0.8),
            )

        def separable(channels):
            return (
                nn.Conv2d(channels, channels, 1, groups=channels),
                nn.Conv2d(channels, 3 * channels, 3, padding="same", groups=channels, bias=False),
                *conv(3 * channels, channels, 1),
            )

        self.srm = nn.Parameter(filters.srm(), requires_grad=False)
        self.srm_bias = nn.Parameter(torch.ones(30), requires_grad=False)
        self.norm = nn.BatchNorm2d(30, 1e-3, 0.8)
        self.narrow = nn.Sequential(*separable(30), *separable(30))
        self.middle = nn.Sequential(*conv(30, 30), *conv(30, 30), nn.AvgPool2d(2), *conv(30, 60))
        self.wide = nn.Sequential(*separable(60), *separable(60))
        self.last = nn.Sequential(
            *(layer for _ in range(3) for layer in (*conv(60, 60), nn.AvgPool2d(2))),
            *(*conv(60, 30, 1), *conv(30, 2, 1)),
        )

    def forward(self, x):
        x = self.norm(3 * torch.tanh(F.conv2d(x, self.srm, self.srm_bias, padding="same")))
        x = self.middle(x + self.narrow(x))
        return self.last(x + self.wide(x)).mean((2, 3))


class SiaBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = conv_norm(inputs, outputs, stride=1 if inputs == outputs else 2, bias=False)
        self.second = conv_norm(outputs, outputs, bias=False)
        self.shortcut = None if inputs == outputs else conv_norm(inputs, outputs, 1, 2, bias=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += x if self.shortcut is None else self.shortcut(x)
        return self.relu(out)


class SiaStegNet(nn.Module):
    """One trunk that runs on each half of the image."""

    def __init__(self):
        super().__init__()
        widths = [(30, 30), (30, 30), (30, 30), (30, 64), (64, 64), (64, 128), (128, 128)]
        self.trunk = nn.Sequential(
            *(nn.Conv2d(1, 30, 5), nn.BatchNorm2d(30), nn.ReLU(inplace=True)),
            *(SiaBlock(*pair) for pair in widths),
            nn.AdaptiveAvgPool2d(1),
        )
        self.trunk[0].weight.detach().copy_(filters.srm(False))
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(513, 2))

    def forward(self, x):
        half = x.shape[3] // 2
        halves = [self.trunk(part).view(-1, 128) for part in (x[..., :half], x[..., half : 2 * half])]
        both, distance = torch.stack(halves), F.pairwise_distance(*halves, keepdim=True)
        return self.head(torch.cat([distance, both.mean(0), both.var(0), both.amin(0), both.amax(0)], 1))


NETWORKS = {
    "SRNet": SRNet,
    "Xu-Net": XuNet,
    "Ye-Net": YeNet,
    "Yedroudj-Net": YedroudjNet,
    "Zhu-Net": ZhuNet,
    "GBRAS-Net": GBRASNet,
    "SiaStegNet": SiaStegNet,
}


def create(name, side):
    """For images whose shorter side is `side`."""
    return YeNet(padded=side < 190) if name == "Ye-Net" else NETWORKS[name]()
