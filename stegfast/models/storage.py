"""Weights on disk: safetensors files that say which network they belong to."""

import copy
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

import safetensors.torch
import torch
from torch import nn

from .. import files
from ..backends import choose_device
from .catalogue import create
from .detector import Detector
from .foreign import Foreign, as_detector, build, is_import_path

FORMAT_VERSION = 1
SHIPPED = {
    name: Path(__file__).parent.parent / "weights" / f"{name}.safetensors"
    for name in ("default", "wang", "croix")
}


def locate(path_or_name: files.StrPath) -> Path:
    """The file of that path if there is one, else the shipped weights of that name."""
    if Path(path_or_name).is_file():
        return Path(path_or_name)
    if (name := str(path_or_name)) in SHIPPED:
        return SHIPPED[name]
    raise FileNotFoundError(f"there is no weights file {name}; the shipped weights are {', '.join(SHIPPED)}")


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(files.as_json(header).encode())
    for key in sorted(tensors):
        digest.update(tensor_bytes(tensors[key]))
    return digest.hexdigest()


def _tensors(model: Detector) -> dict[str, torch.Tensor]:
    """Copies, since safetensors refuses weights that share their memory."""
    state = model.module.state_dict()
    if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise ValueError(f"a weights file holds only tensors, and {others[0]} of {model.name} is not one")
    return {k: v.to("cpu", memory_format=torch.contiguous_format, copy=True) for k, v in state.items()}


def checksum(model: Detector) -> str:
    """Stands for a model that is in no file."""
    return _checksum(model.card, _tensors(model))


def digest(model: Detector) -> str:
    """Stands for all that training takes from starting weights: the tensors, and the covers that they saw."""
    seen = {use: model.card.get(use) for use in ("trained_on", "validated_on")}
    return _checksum(seen, _tensors(model))[:16]


def _misfit(tensors: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> str | None:
    for key in {**expected, **tensors}:
        if key not in tensors or key not in expected:
            return f"{key} is missing" if key in expected else f"{key} has no place"
        if not nn.parameter.is_lazy(expected[key]) and tensors[key].shape != expected[key].shape:
            return f"{key} is {tuple(tensors[key].shape)}, not {tuple(expected[key].shape)}"
    return None


def is_stock(model: Detector) -> bool:
    """Whether `create` builds it again. What only training feels, such as dropout, may differ."""

    def layers(detector: Detector) -> str:
        return re.sub(r"Sync|\b(p|momentum|inplace|trainable)=[^,)]*", "", repr(detector))

    if isinstance(model, Foreign) or not model.name:
        return False
    with torch.device("meta"):
        stock = create(model.name, **model.options)
    return layers(model) == layers(stock) and not _misfit(model.state_dict(), stock.state_dict())


def save(model: nn.Module | files.StrPath, path: files.StrPath) -> None:
    """Writes a model's weights and card, replacing `path` atomically."""
    detector = resolve(model)
    tensors = _tensors(detector)
    header: dict[str, Any] = {"version": FORMAT_VERSION, "model": detector.name, "options": detector.options}
    if not is_stock(detector):
        changed = f"changed {detector.name}" if detector.name else type(detector).__name__
        header |= {"model": detector.name if isinstance(detector, Foreign) else changed, "foreign": True}
    header["card"] = detector.card
    header["sha256"] = _checksum(header, tensors)
    files.write(path, safetensors.torch.save(tensors, {"stegfast": files.as_json(header)}))


@overload
def load(path: files.StrPath) -> Detector: ...
@overload
def load[Module: nn.Module](path: files.StrPath, into: Module) -> Module: ...
def load(path: files.StrPath, into: nn.Module | None = None) -> nn.Module:
    """Reads what `save` wrote, or the shipped "default", "wang" or "croix". The model is in eval mode.

    A built-in one comes on the CPU, in the type that it was saved in. A network of your own is never
    built from a file: give it as `into`, and it gets the weights and the card.
    """
    path = locate(path)
    try:
        header, tensors = _read(path)
        model = _built(header) if into is None else as_detector(into)
        fill(model, tensors, header["card"] if header else {}, assign=into is None)
    except KeyError as error:
        raise ValueError(f"cannot load {path}: it is damaged: its header lacks {error}") from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    return (model if into is None else into).eval()


def fill(
    model: Detector, tensors: Mapping[str, torch.Tensor], card: Mapping[str, Any], assign: bool = False
) -> None:
    """Gives a model these weights and this card, or leaves it as it was."""
    if misfit := _misfit(tensors, model.module.state_dict()):
        raise ValueError(f"its tensors do not fit {model.name}: {misfit}")
    facts = dict(card)
    model.module.load_state_dict(tensors, assign=assign)
    model.card.clear()
    model.card.update(facts)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The header, which is empty if another program wrote the file, and the tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("stegfast", "{}"))
            if header and header["version"] != FORMAT_VERSION:
                raise ValueError(f"its format version is {header['version']}, which needs a newer stegfast")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        if path.suffix in (".pt", ".pth", ".pkl", ".ckpt") or zipfile.is_zipfile(path):
            raise ValueError(
                "it looks like a torch pickle, which could run code, and stegfast reads only safetensors. "
                "Load it into your module with torch; then pass the module, or write it with stegfast.save"
            ) from error
        raise ValueError(f"it is damaged, or not a safetensors file ({error})") from error
    if header and header.pop("sha256", None) not in (None, _checksum(header, tensors)):
        raise ValueError("it is damaged: its content does not match its checksum")
    return header, tensors


def contents(path: files.StrPath) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors and the card that `save` wrote, whatever their network."""
    try:
        header, tensors = _read(Path(path))
        return tensors, header["card"]
    except (KeyError, ValueError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def is_weights(path: files.StrPath) -> bool:
    """Whether `save` wrote this file."""
    try:
        contents(path)
    except ValueError:
        return False
    return True


def _built(header: Mapping[str, Any]) -> Detector:
    if not header or header.get("foreign"):
        found = (
            f"the weights of a {header['model']}"
            if header
            else "a safetensors file that stegfast did not write"
        )
        raise ValueError(
            f"it is {found}, and no file makes stegfast run code. Give the network too: "
            "load(path, into=module); --into package.module:callable; or for train, that as --model "
            "and this file as --init"
        )
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
        return create(header["model"], **header["options"])


def resolve(model: nn.Module | files.StrPath, device: torch.device | None = None) -> Detector:
    """From a module, compiled or not; a weights file or shipped weights; or "package.module:callable".

    A given module is never moved. If it is not on `device`, a copy is, which shares its card.
    """
    if isinstance(model, str) and is_import_path(model) and not os.path.exists(model):
        return as_detector(build(model).to(device))
    if isinstance(model, str | os.PathLike):
        return load(model).to(device)
    detector = as_detector(model)
    if device is None or detector.device == torch.empty(0, device=device).device:
        return detector
    return as_detector(copy.deepcopy(detector.module, {id(detector.card): detector.card}).to(device))


def for_scoring(model: nn.Module | files.StrPath, device: str | None) -> Detector:
    """With no `device`, a given module stays where it is, and any other goes to a GPU if there is one."""
    return resolve(model, None if device is None and isinstance(model, nn.Module) else choose_device(device))
