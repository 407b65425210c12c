"""Draws docs/speed.svg from the tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
SHOWN = [
    "104 channels, forward, 16x256x256",
    "104 channels, forward + backward, 16x256x256",
    "30 channels, tanh, forward, 16x256x256",
    "30 trainable, forward + backward, 16x256x256",
    *(f"{name}, inference, 1x256x256" for name in ("wang", "croix")),
    *(f"{name}, training, 16x256x256" for name in ("wang", "croix")),
]

page = (DOCS / "benchmarks.md").read_text()
ratios = [float(re.search(rf"\| {re.escape(case)} \|.* ([\d.]+)x \|", page)[1]) for case in SHOWN]
figure = Figure(figsize=(8, 3), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(SHOWN, ratios, color="#2a6f97"), fmt="%.3gx", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xlabel="speed over the fastest float32 peer, on two CPU cores", xlim=(0, 1.12 * max(ratios)))
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stegfast"}):
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
