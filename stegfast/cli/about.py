"""The commands that show what is installed."""

import importlib.metadata
import platform
import tempfile
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from .. import __version__, backends
from ..kernels import cpu


def info() -> None:
    """Print versions, and the back end and instruction set in use."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    sets = f"native, {cpu.instruction_set} (available: {', '.join(cpu.instruction_sets)})"
    facts = {
        "stegfast": __version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        "triton": importlib.import_module("triton").__version__ if backends.HAS_TRITON else "not installed",
        "CPU back end": sets if cpu.instruction_set else "reference: the C++ extension is missing",
        "GPU back end": f"{'triton' if backends.HAS_TRITON else 'reference'}, {gpu}" if gpu else "no GPU",
    }
    for name, fact in facts.items():
        print(f"{name:14}{fact}")


def demo(minutes: Annotated[float, Option(help="Training time for each network.")] = 1.0) -> None:
    """Run the shipped detector, time the kernels, then train and test both networks."""
    from ..demo import ALGORITHM, PAYLOAD, SEEN, TILE, UNSEEN, accuracies, findings, speeds

    info()
    with tempfile.TemporaryDirectory() as folder:
        forms = findings(Path(folder))
    print(f"\n{'The shipped detector':30}", *(f"{finding.path:12}" for finding in forms["clean"]))
    for form, found in forms.items():
        print(f"{form:30}", *(f"{finding.verdict:12}" for finding in found))
    print(f"\n{'Four 256x256 images':24}{'stegfast':>11}{'plain torch':>14}")
    for title, ours, plain in speeds():
        print(f"{title:24}{ours:8.1f} ms{plain:11.1f} ms{plain / ours:7.1f}x", flush=True)
    print(f"\nEmbedding {ALGORITHM} at {PAYLOAD} bpp, a high payload, in {TILE}x{TILE} tiles.")
    print(f"Training for {minutes:g} min on {', '.join(SEEN)}; testing on {', '.join(UNSEEN)}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, result in accuracies(Path(folder), minutes):
            value, low, high = result.metrics["accuracy"]
            pairs = f"{len(result.names)} unseen pairs, AUC {result.metrics['auc'].value:.3f}"
            print(f"{name:7}accuracy {value:.1%} ({low:.0%} to {high:.0%}) on {pairs}", flush=True)
