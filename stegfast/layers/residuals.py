"""The filter layers."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from .. import filters, functional, spec
from .hooks import is_intercepted


class _FilterLayer(nn.Module):
    weight: nn.Parameter | None

    def __init__(
        self,
        activation: str | None,
        threshold: float,
        padding: str,
        out_dtype: torch.dtype | None,
        memory_format: torch.memory_format,
    ) -> None:
        super().__init__()
        spec.check_output(out_dtype, memory_format)
        self.activation, self.threshold, self.padding = activation, threshold, padding
        self.out_dtype = out_dtype
        self.channels_last = memory_format == torch.channels_last

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps fixed taps out of 16-bit types, where their rounding outweighs a change of ±1."""

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and converted.element_size() < 4:
                return tensor.to(converted.device)
            return converted

        fixed = self.weight is not None and not self.weight.requires_grad
        return super()._apply(convert if fixed else fn, recurse)

    def extra_repr(self) -> str:
        trainable = self.weight is not None and self.weight.requires_grad
        return (
            f"activation={self.activation!r}, threshold={self.threshold}, padding={self.padding!r}, "
            f"trainable={trainable}"
        )


class JointResiduals(_FilterLayer):
    """Wang-Net's front end; see `functional.joint_residuals`.

    With fixed filters it has no state. `trainable` stores the taps, as `normalize` leaves them, in
    the parameter `weight`.

    >>> JointResiduals(dct=False)(torch.zeros(2, 1, 32, 32)).shape
    torch.Size([2, 40, 32, 32])
    """

    def __init__(
        self,
        srm: bool = True,
        dct: bool = True,
        minmax: bool = True,
        activation: str | None = "tlu",
        threshold: float = 3.0,
        padding: str = "zeros",
        normalize: bool = True,
        trainable: bool = False,
        out_dtype: torch.dtype | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(activation, threshold, padding, out_dtype, memory_format)
        self.srm, self.dct, self.minmax, self.normalize = srm, dct, minmax, normalize
        self.out_channels = self.bank().channels  # for each input plane
        self.register_parameter(
            "weight", nn.Parameter(torch.empty(self._taps().shape)) if trainable else None
        )
        self.reset_parameters()

    def _taps(self) -> Tensor:
        parts = [filters.srm(self.normalize, torch.float64)] if self.srm or self.minmax else []
        return torch.cat([*parts, filters.dct(torch.float64)] if self.dct else parts)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            self.weight.detach().copy_(self._taps())

    def bank(self) -> spec.Bank:
        return spec.joint_bank(
            self.srm, self.dct, self.minmax, self.activation, self.threshold, self.padding, self.normalize
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.joint_residuals(
            x,
            self.srm,
            self.dct,
            self.minmax,
            self.activation,
            self.threshold,
            self.padding,
            self.normalize,
            self.weight,
            self.out_dtype,
            self.memory_format,
        )

    def extra_repr(self) -> str:
        return f"{self.out_channels} channels, {super().extra_repr()}"


class SRMResiduals(JointResiduals):
    """The 30 SRM channels of `JointResiduals`."""

    def __init__(
        self,
        activation: str | None = "tlu",
        threshold: float = 3.0,
        padding: str = "zeros",
        normalize: bool = True,
        trainable: bool = False,
        out_dtype: torch.dtype | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            True, False, False, activation, threshold, padding, normalize, trainable, out_dtype, memory_format
        )


class FilterBank(_FilterLayer):
    """Any filters of up to 5x5 with their activation; see `functional.filter_bank`.

    It copies `weight` and `bias` into parameters of those names, which need gradients if `trainable`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    follows_input = False  # then a channels-last input gives a channels-last output

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = "tlu",
        threshold: float = 3.0,
        padding: str = "zeros",
        trainable: bool = False,
        out_dtype: torch.dtype | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        margins: Sequence[int] | None = None,
    ) -> None:
        super().__init__(activation, threshold, padding, out_dtype, memory_format)

        def parameter(values: Tensor) -> nn.Parameter:
            copy = torch.as_tensor(values).detach().clone()
            return nn.Parameter(copy if copy.is_floating_point() else copy.float(), trainable)

        self.weight = parameter(weight)
        self.register_parameter("bias", None if bias is None else parameter(bias))
        self.margins = None if margins is None else tuple(margins)
        self.out_channels, self.in_channels = self.bank().channels, self.weight.shape[1]

    def bank(self) -> spec.Bank:
        return spec.dense_bank(
            self.weight, self.bias, self.activation, self.threshold, self.padding, self.margins
        )

    @classmethod
    def from_conv(cls, conv: nn.Conv2d, activation: str | None = None, threshold: float = 3.0) -> Self:
        """A layer that computes `activation(conv(x))` with conv's own parameters and `state_dict` keys.

        Raises ValueError, with the reason, if it could not give the same results.

        >>> sorted(FilterBank.from_conv(nn.Conv2d(1, 30, 5, padding=2), "tlu").state_dict())
        ['bias', 'weight']
        """
        if obstacle := _obstacle(conv):
            raise ValueError(f"FilterBank cannot replace this convolution: {obstacle}")
        left, right, top, bottom = conv._reversed_padding_repeated_twice
        padding = "reflect" if conv.padding_mode == "reflect" else "zeros"
        layer = cls(
            conv.weight, conv.bias, activation, threshold, padding, margins=(top, bottom, left, right)
        )
        layer.channels_last, layer.follows_input = (
            not conv.weight.is_contiguous(),
            True,
        )  # as conv's output would
        # The same objects, so that an optimiser which already holds them keeps working.
        layer.register_parameter("weight", conv._parameters["weight"])
        layer.register_parameter("bias", conv._parameters["bias"])
        return layer.train(conv.training)

    def forward(self, x: Tensor) -> Tensor:
        follows = self.follows_input and isinstance(x, Tensor) and x.dim() == 4 and _is_channels_last(x)
        return functional.filter_bank(
            x,
            self.weight,
            self.bias,
            self.activation,
            self.threshold,
            self.padding,
            self.margins,
            self.out_dtype,
            torch.channels_last if follows else self.memory_format,
        )

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, {super().extra_repr()}"


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _obstacle(conv: nn.Conv2d) -> str | None:
    kind = type(conv)
    if not isinstance(conv, nn.Conv2d):
        return f"it is a {kind.__name__}, not an nn.Conv2d"
    if (kind.forward, kind._conv_forward) != (nn.Conv2d.forward, nn.Conv2d._conv_forward):
        return f"{kind.__name__} has a forward pass of its own"
    if is_intercepted(conv):
        return "it has hooks or a replaced forward pass, which would be lost"
    if extra := set(conv.state_dict()) - {"weight", "bias"}:
        return f"it has state besides a weight and a bias: {', '.join(sorted(extra))}"
    if "weight" not in conv._parameters or "bias" not in conv._parameters:
        return "its weight or bias is not a parameter"
    for name, plain in (("stride", (1, 1)), ("dilation", (1, 1)), ("groups", 1)):
        if getattr(conv, name) != plain:
            return f"{name} is {getattr(conv, name)}, not 1"
    if max(conv.weight.shape[2:]) > spec.MAX_SUPPORT:
        return f"kernel_size is {tuple(conv.weight.shape[2:])}, over 5x5"
    margin = max(conv._reversed_padding_repeated_twice)
    if margin > spec.MAX_MARGIN:
        return f"padding is {conv.padding}, over 4"
    if margin and conv.padding_mode not in ("zeros", "reflect"):
        return f"padding_mode is {conv.padding_mode!r}, not 'zeros' or 'reflect'"
    return None
