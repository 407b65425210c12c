"""The convolution block."""

import math

from torch import Tensor, nn

from .. import reference
from ..ops.programs import run
from ..spec import Block, Pointwise, Tape, check_threshold
from ..spec.steps import Slot
from .hooks import is_ordinary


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
        if pool not in (False, True):
            raise ValueError(f"pool must be True, for a 2x2 average, or False; got {pool!r}")
        if threshold is not None:
            check_threshold(threshold)
        self.negative_slope, self.threshold = negative_slope, threshold
        self.activation_first, self.pool = activation_first, bool(pool)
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

    def is_fusible(self) -> bool:
        """Whether its parts need not be called as modules."""
        depthwise = self.depthwise
        return (
            is_ordinary(self.dropout, nn.Dropout2d)
            and _keeps_size(self.conv, 1)
            and (
                depthwise is None
                or (_keeps_size(depthwise, depthwise.out_channels) and depthwise.bias is None)
            )
            and (self.norm is None or is_ordinary(self.norm, nn.BatchNorm2d))
        )

    def describe(self, tape: Tape, x: Slot) -> Slot:
        block = Block(
            weight=self.conv.weight,
            bias=self.conv.bias,
            depthwise=None if self.depthwise is None else self.depthwise.weight,
            pointwise=self._pointwise(),
            dropout=self.dropout.p if self.dropout.training else 0.0,
        )
        return tape.block(x, block if self.norm is None else with_norm(block, self.norm, tape))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fusible():
            tape = Tape(x)
            return tape.play(run, self.describe(tape, tape.start))
        x = self.dropout(x)
        x = self.conv(x if self.depthwise is None else self.depthwise(x))
        x = x if self.norm is None or self.activation_first else self.norm(x)
        for activation in self._pointwise().activations():
            x = reference.activate(x, activation)
        x = self.norm(x) if self.norm is not None and self.activation_first else x
        return nn.functional.avg_pool2d(x, 2) if self.pool else x

    def extra_repr(self) -> str:
        return (
            f"negative_slope={self.negative_slope}, threshold={self.threshold}, "
            f"activation_first={self.activation_first}, pool={self.pool}"
        )


def _keeps_size(conv: nn.Conv2d, groups: int) -> bool:
    if not is_ordinary(conv, nn.Conv2d):
        return False
    half = conv.kernel_size[0] // 2
    geometry = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    return geometry == ((2 * half + 1, 2 * half + 1), (half, half), (1, 1), (1, 1), groups, "zeros")


def with_norm(block: Block, norm: nn.BatchNorm2d, tape: Tape) -> Block:
    """The block with this BatchNorm, which will count the batch when the tape is played."""
    momentum, mean, variance = norm.momentum, norm.running_mean, norm.running_var
    if norm.training and not norm.track_running_stats:
        mean = variance = None
    elif norm.training and (counter := norm.num_batches_tracked) is not None:
        tape.counters.append(counter)
        if momentum is None:
            momentum = 1 / (float(counter) + sum(other is counter for other in tape.counters))
    return block._replace(
        pointwise=block.pointwise._replace(eps=norm.eps),
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        running_mean=mean,
        running_var=variance,
        batch_statistics=norm.training or mean is None,
        momentum=momentum or 0.0,
    )
