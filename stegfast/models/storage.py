"""Weights on disk: safetensors files that say which network they belong to."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from .. import files
from . import Network, create

FORMAT_VERSION = 1
SHIPPED = {
    name: Path(__file__).parent.parent / "weights" / f"{file}.safetensors"
    for name, file in {"default": "wang", "wang": "wang", "croix": "croix"}.items()
}


def locate(path_or_name: files.StrPath) -> Path:
    """The file of that path if there is one, else the shipped weights of that name."""
    if Path(path_or_name).is_file():
        return Path(path_or_name)
    if (name := str(path_or_name)) in SHIPPED:
        return SHIPPED[name]
    raise FileNotFoundError(f"there is no weights file {name}; the shipped weights are {', '.join(SHIPPED)}")


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for key in sorted(tensors):
        digest.update(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest(model: Network) -> str:
    """Stands for all that training takes from starting weights: the tensors, and the covers that they saw."""
    seen = {use: model.card.get(use) for use in ("trained_on", "validated_on")}
    return _checksum(seen, model.state_dict())[:16]


def save(model: Network, path: files.StrPath) -> None:
    """Writes a network from `models.create`, with its settings and card, replacing `path` atomically."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    if not isinstance(model, Network) or not model.name:
        raise TypeError(f"save takes a network from stegfast.models.create; got {type(model).__name__}")
    tensors = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    with torch.device("meta"):
        expected = create(model.name, **model.options).state_dict()
    changed = [
        k
        for k in tensors | expected
        if k not in tensors or k not in expected or tensors[k].shape != expected[k].shape
    ]
    if changed:
        raise ValueError(
            f"this is no longer a {model.name!r} network, so it could not be loaded: see {changed[0]}"
        )
    header = {"version": FORMAT_VERSION, "model": model.name, "options": model.options, "card": model.card}
    header["sha256"] = _checksum(header, tensors)
    files.write(path, safetensors.torch.save(tensors, {"stegfast": json.dumps(header)}))


def load(path: files.StrPath) -> Network:
    """Reads what `save` wrote, or the shipped "default", "wang" or "croix".

    The network is on the CPU, in eval mode, in the type that it was saved in.
    """
    path = locate(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "stegfast" not in metadata:
                raise ValueError("it is a safetensors file that stegfast did not write")
            header = json.loads(metadata["stegfast"])
            if header["version"] != FORMAT_VERSION:
                raise ValueError(f"its format version is {header['version']}, which needs a newer stegfast")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if header.pop("sha256", None) not in (None, _checksum(header, tensors)):
            raise ValueError("it is damaged: its content does not match its checksum")
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
            model = create(header["model"], **header["options"])
        model.load_state_dict(tensors, assign=True)
        model.card = dict(header["card"])
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is damaged, or not a safetensors file ({error})") from error
    except KeyError as error:
        raise ValueError(f"cannot load {path}: it is damaged: its header lacks {error}") from error
    except RuntimeError as error:
        raise ValueError(f"cannot load {path}: its tensors do not fit the network that it names") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    return model.eval()
