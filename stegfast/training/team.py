"""The processes that train together: one, or those that `torchrun` started."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..backends import choose_device


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader keeps the clock, validates and writes."""
        return self.rank == 0

    def agree(self, value: float) -> float:
        """The leader's value."""
        if self.size == 1:
            return value
        dist.broadcast(shared := torch.tensor([value], dtype=torch.float64), 0)
        return shared.item()

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites them with the leader's."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def wait(self) -> None:
        if self.size > 1:
            dist.all_reduce(torch.zeros(1))

    def wrap(self, objective: nn.Module, unused_parameters: bool) -> nn.Module:
        """With gradients averaged over the processes."""
        if self.size == 1:
            return objective
        return DistributedDataParallel(
            objective, broadcast_buffers=False, find_unused_parameters=unused_parameters
        )


@contextlib.contextmanager
def join(device: str | None) -> Iterator[Team]:
    chosen = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(chosen)
        return
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield Team(chosen, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
