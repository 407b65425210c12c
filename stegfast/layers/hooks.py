"""Whether a module's work may be done without calling it."""

from torch import nn
from torch.nn.modules import module as modules


def is_intercepted(module: nn.Module) -> bool:
    """Whether it has hooks of its own, or a replaced `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_ordinary(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module) is kind and not (
        is_intercepted(module)
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )
