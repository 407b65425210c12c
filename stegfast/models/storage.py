"""Weights on disk: safetensors files that say which network they belong to."""

import json
from pathlib import Path

import safetensors.torch
import torch

from .. import files
from . import Network, create

FORMAT_VERSION = 1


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
    files.write(path, safetensors.torch.save(tensors, {"stegfast": json.dumps(header)}))


def load(path: files.StrPath) -> Network:
    """Reads what `save` wrote: on the CPU, in eval mode, in the type that it was saved in."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "stegfast" not in metadata:
                raise ValueError("it is a safetensors file that stegfast did not write")
            header = json.loads(metadata["stegfast"])
            if header["version"] != FORMAT_VERSION:
                raise ValueError(f"its format version is {header['version']}, which needs a newer stegfast")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
            model = create(header["model"], **header["options"])
        model.load_state_dict(tensors, assign=True)
        model.card = dict(header["card"])
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is damaged, or not a safetensors file ({error})") from error
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    return model.eval()
