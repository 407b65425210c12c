"""The convolution block, and the container that fuses neighbouring blocks."""

import math

from torch import Tensor, nn

from .. import functional, reference
from ..spec import Bank, Block, Pointwise, check_threshold
from .residuals import JointResiduals, SRMResiduals, has_hooks


class ConvBlock(nn.Module):
    """Dropout, a size-keeping convolution, BatchNorm, an activation and 2x2 average pooling, fused.

    Its state is that of the ordinary modules `depthwise`, `conv` and `norm`. If one of them is
    hooked or replaced, say by SyncBatchNorm, the block calls them one by one.

    Args:
        kernel_size: odd. With `separable`, a depthwise convolution of this size and then a 1x1.
        negative_slope, threshold: the activation is `clamp(leaky_relu(x, slope), ±threshold)`. The
            default is ReLU; a slope of 1 with no threshold is none, and -1 is the absolute value.
        activation_first: activate before the BatchNorm, as Croix-Net does.
        dropout: the chance of dropping a whole input channel in training.
        bias: by default, only where the BatchNorm would not cancel it.

    >>> import torch
    >>> ConvBlock(8, 16, threshold=3.0, pool=True)(torch.randn(2, 8, 32, 32)).shape
    torch.Size([2, 16, 16, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        separable: bool = False,
        negative_slope: float = 0.0,
        threshold: float | None = None,
        activation_first: bool = False,
        pool: bool = False,
        dropout: float = 0.0,
        bias: bool | None = None,
        norm: bool = True,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
    ) -> None:
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd and positive; got {kernel_size!r}")
        if threshold is not None:
            check_threshold(threshold)
        self.negative_slope, self.threshold = negative_slope, threshold
        self.activation_first, self.pool = activation_first, pool
        self.dropout = nn.Dropout2d(dropout)
        self.depthwise = None
        if separable:
            self.depthwise = nn.Conv2d(
                in_channels,
                in_channels,
                kernel_size,
                padding=kernel_size // 2,
                groups=in_channels,
                bias=False,
            )
        size = 1 if separable else kernel_size
        bias = activation_first or not norm if bias is None else bias
        self.conv = nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias=bias)
        self.norm = nn.BatchNorm2d(out_channels, eps, momentum) if norm else None

    def _pointwise(self) -> Pointwise:
        threshold = math.inf if self.threshold is None else self.threshold
        return Pointwise(self.negative_slope, threshold, self.activation_first, self.pool)

    def _block(self) -> Block | None:
        """This call's work, or None if the parts have to be called as modules."""
        dropout, depthwise, conv, norm = self.dropout, self.depthwise, self.conv, self.norm
        if not (
            _is_ordinary(dropout, nn.Dropout2d)
            and _is_ordinary_conv(conv, 1)
            and (
                depthwise is None
                or (_is_ordinary_conv(depthwise, conv.in_channels) and depthwise.bias is None)
            )
            and (norm is None or _is_ordinary(norm, nn.BatchNorm2d))
        ):
            return None
        block = Block(
            conv.weight,
            conv.bias,
            None if depthwise is None else depthwise.weight,
            self._pointwise(),
            dropout=dropout.p if dropout.training else 0.0,
        )
        return block if norm is None else _with_norm(block, norm)

    def forward(self, x: Tensor) -> Tensor:
        block = self._block()
        if block is not None:
            return functional.conv_block(x, block)
        x = self.dropout(x)
        x = self.conv(x if self.depthwise is None else self.depthwise(x))
        if self.activation_first:
            x = reference.activate(x, self._pointwise())
        x = x if self.norm is None else self.norm(x)
        if not self.activation_first:
            x = reference.activate(x, self._pointwise())
        return nn.functional.avg_pool2d(x, 2) if self.pool else x

    def extra_repr(self) -> str:
        return (
            f"negative_slope={self.negative_slope}, threshold={self.threshold}, "
            f"activation_first={self.activation_first}, pool={self.pool}"
        )


class ConvStack(nn.Sequential):
    """An `nn.Sequential` that fuses each run of ConvBlocks and BatchNorm2d layers.

    A fixed `JointResiduals` or `SRMResiduals` before a run joins it. A layer with hooks runs alone,
    so its hooks see what they would in an `nn.Sequential`.
    """

    def forward(self, input: Tensor) -> Tensor:
        x = input
        front: JointResiduals | None = None
        blocks: list[Block] = []
        for layer in self:
            block = _as_block(layer)
            if block is not None:
                blocks.append(block)
                continue
            x, front, blocks = _run(x, front, blocks), None, []
            if isinstance(layer, JointResiduals) and _is_fixed_front(layer):
                front = layer
            else:
                x = layer(x)
        return _run(x, front, blocks)


def _run(x: Tensor, front: JointResiduals | None, blocks: list[Block]) -> Tensor:
    if not blocks:
        return x if front is None else front(x)
    bank: Bank | None = None if front is None else front.bank()
    return functional.conv_blocks(x, blocks, bank)


def _is_ordinary(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module) is kind and not has_hooks(module)


def _is_ordinary_conv(conv: nn.Conv2d, groups: int) -> bool:
    if not _is_ordinary(conv, nn.Conv2d):
        return False
    half = conv.kernel_size[0] // 2
    geometry = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    return geometry == ((2 * half + 1, 2 * half + 1), (half, half), (1, 1), (1, 1), groups, "zeros")


def _is_fixed_front(layer: JointResiduals) -> bool:
    ordinary = _is_ordinary(layer, JointResiduals) or _is_ordinary(layer, SRMResiduals)
    return ordinary and layer.weight is None and layer.out_dtype is None


def _as_block(layer: nn.Module) -> Block | None:
    if isinstance(layer, ConvBlock) and _is_ordinary(layer, ConvBlock):
        return layer._block()
    if isinstance(layer, nn.BatchNorm2d) and _is_ordinary(layer, nn.BatchNorm2d):
        return _with_norm(Block(None), layer)
    return None


def _with_norm(block: Block, norm: nn.BatchNorm2d) -> Block:
    """Adds a BatchNorm to the block, and counts the batch as its own forward pass would."""
    momentum, mean, variance = norm.momentum, norm.running_mean, norm.running_var
    if norm.training and not norm.track_running_stats:
        mean = variance = None
    elif norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        momentum = 1 / float(norm.num_batches_tracked) if momentum is None else momentum
    return Block(
        *block[:3],
        Pointwise(*block.pointwise[:4], norm.eps),
        norm.weight,
        norm.bias,
        mean,
        variance,
        norm.training or mean is None,
        momentum or 0.0,
        block.dropout,
    )
