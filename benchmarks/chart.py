"""Draws docs/speed.svg from the tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"

page = (DOCS / "benchmarks.md").read_text()
rows = re.findall(r"^\| (\S+Net) \| ([\d.]+)x \(.*?\| ([\d.]+)x \(", page, re.MULTILINE)  # at the first size
names, *columns = zip(*rows, strict=True)
figure = Figure(figsize=(8, 3.6), layout="constrained")
axes = figure.subplots()
for label, column, shift, colour in zip(
    ("inference", "training"), columns, (-0.2, 0.2), ("#2a6f97", "#e09f3e"), strict=True
):
    bars = axes.barh(
        [i + shift for i in range(len(names))], list(map(float, column)), 0.4, color=colour, label=label
    )
    axes.bar_label(bars, fmt="%.1fx", padding=3)
axes.set_yticks(range(len(names)), names)
axes.legend(frameon=False)
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xlabel="speed of accelerate over the best of eager torch and torch.compile, on two CPU cores")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stegfast"}):
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
