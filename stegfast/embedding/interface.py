"""The functions that users call, on batches, and their forms for one cover."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops.registry import register
from ..spec import check_choice
from .arguments import Algorithm, Payload, as_batch, as_payloads, check_values, name_and_costs
from .distortion import COSTS, WET, fill_costs
from .probabilities import OWN, SLACK, find_chances
from .simulation import draw_stegos, key_of, resolve_seed

_GROUP = 2**20  # samples whose chances `embed` holds at once, unless one image has more


class CannotEmbed(ValueError):
    def __init__(self, image: int, cause: str) -> None:
        super().__init__(image, cause)
        self.image, self.cause = image, cause

    def __str__(self) -> str:
        return f"cannot embed in image {self.image}: {self.cause}"


def costs(covers: Tensor, algorithm: str, payload: Payload = 0.4) -> tuple[Tensor, Tensor]:
    """The costs of +1 and of -1 at each pixel under "wow", "s-uniward", "hill" or "mipod".

    `covers` is uint8 (N, C, H, W), and both results are float32 of that shape. A forbidden change,
    such as +1 at 255, costs 1e10. Only MiPOD's costs depend on the `payload`.

    >>> plus, minus = costs(torch.full((1, 1, 8, 8), 255, dtype=torch.uint8), "s-uniward")
    >>> plus.min().item(), minus.max().item() < 100
    (10000000000.0, True)
    """
    check_choice("algorithm", algorithm, tuple(COSTS))
    images = as_batch(covers)
    if algorithm == "mipod":
        cost = (1 / change_probabilities(images, algorithm, payload)[0] - 2).log_().clamp_min_(0)
    else:
        fill_costs(images, algorithm, cost := torch.empty_like(images, dtype=torch.float32))
    cost = cost.view(covers.shape).to(covers.device)
    return cost.masked_fill(covers == 255, WET), cost.masked_fill_(covers == 0, WET)


def change_probabilities(
    covers: Tensor, algorithm: Algorithm, payload: Payload, *, strict: bool = True
) -> tuple[Tensor, Tensor]:
    """The chances with which `embed` adds 1 to each pixel, and takes 1 from it.

    Both are float32, of the covers' shape. A cover that cannot hold the payload raises ValueError, or
    with `strict=False` gets all that it can hold.

    >>> covers = torch.zeros(2, 3, 8, 8, dtype=torch.uint8)
    >>> plus, minus = change_probabilities(covers, "lsb-matching", 0.5)
    >>> plus.shape, (plus + minus).mean().item()
    (torch.Size([2, 3, 8, 8]), 0.25)
    """
    if isinstance(covers, Tensor) and covers.is_meta:  # a model's dry run, which has only shapes
        return covers.float(), covers.float()
    images = as_batch(covers)
    name, own = name_and_costs(algorithm, covers)
    (chances,) = _chances_op((name, strict), images, as_payloads(payload, len(images)), *own)
    chances = chances.view(2, *covers.shape).to(covers.device)
    return chances[0], chances[1]


def _chances(settings: tuple[str, bool], covers: Tensor, payload: Tensor, *own: Tensor) -> list[Tensor]:
    (name, strict), payloads = settings, payload.tolist()
    check_values(name, payloads, own)
    chances, capacities = find_chances(covers.contiguous(), name, payloads, *own)
    if strict:
        _check_room(name, payloads, capacities)
    return [chances]


# As an op, it stays within the graph of a compiled or accelerated model.
_chances_op = register(
    "change_probabilities",
    _chances,
    lambda settings, covers, *others: [covers.new_empty(2, *covers.shape, dtype=torch.float32)],
)


def _check_room(name: str, payloads: Sequence[float], capacities: Sequence[float], first: int = 0) -> None:
    for i, (payload, capacity) in enumerate(zip(payloads, capacities, strict=True), first):
        if payload > capacity * SLACK:
            fault = "too many changes are forbidden" if name == OWN else "it is too flat or saturated"
            raise CannotEmbed(i, f"{fault} for {payload:g} bpp: under {name} it holds {capacity:.3g}")


def embed(covers: Tensor, algorithm: Algorithm, payload: Payload, seed: int | None = None) -> Tensor:
    """Stegos of uint8 (N, C, H, W) covers, with `payload` bits a sample: one number, or one for each image.

    `algorithm` is "wow", "s-uniward", "hill", "mipod", "lsb-matching" or "lsb-replacement", or costs of
    your own in the form that `costs` gives. An image's key comes from `seed` and its own pixels, so
    different covers share no key and batching changes nothing. No seed means a random one. A cover that
    cannot hold the payload raises ValueError.

    >>> covers = torch.randint(256, (2, 1, 64, 64), dtype=torch.uint8)
    >>> (embed(covers, "wow", 0.4, seed=1).int() - covers).unique().tolist()
    [-1, 0, 1]
    """
    images, seed = as_batch(covers), resolve_seed(seed)
    (name, own), payloads = name_and_costs(algorithm, covers), as_payloads(payload, len(images)).tolist()
    check_values(name, payloads, own)
    stegos, samples = torch.empty_like(images), images.shape[1:].numel()
    for first in range(0, len(images), count := max(1, _GROUP // samples)):
        part = slice(first, first + count)
        chances, capacities = find_chances(images[part], name, payloads[part], *(cost[part] for cost in own))
        _check_room(name, payloads[part], capacities, first)
        draw_stegos(images[part], chances, [key_of(cover, seed) for cover in images[part]], stegos[part])
    for i, (cover, stego) in enumerate(zip(images, stegos, strict=True)):
        if torch.equal(stego, cover):
            raise CannotEmbed(i, f"{payloads[i]:g} bits a pixel changed none of its {samples} pixels")
    return stegos.view(covers.shape).to(covers.device)


def _alone(function: Callable[..., Tensor], cover: Tensor, *arguments: object) -> Tensor:
    try:
        return function(cover.reshape(-1, *cover.shape[-2:]), *arguments).view(cover.shape)
    except CannotEmbed as error:
        raise ValueError(error.cause) from None


def embed_one(cover: Tensor, algorithm: str, payload: float, seed: int) -> Tensor:
    """`embed` for one (H, W) or (P, H, W) cover. Errors speak of the cover as "it"."""
    return _alone(embed, cover, algorithm, payload, seed)


def chance_map(cover: Tensor, algorithm: str, payload: float) -> Tensor:
    """For one (H, W) or (P, H, W) cover: half of each pixel's chance of being changed."""
    return _alone(lambda planes: torch.add(*change_probabilities(planes, algorithm, payload)).div_(2), cover)
