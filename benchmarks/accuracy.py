"""Prints the equal-time table of docs/results.md: `python -m benchmarks.accuracy COVERS OUT`.

Each network is one run in OUT, so the same command resumes.
"""

import argparse
from pathlib import Path

from stegfast import models
from stegfast.training import evaluate, train

from .measure import table

EMBEDDING = {"algorithm": "s-uniward", "payload": 0.4}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("covers", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=models.NAMES)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--split", default="7:1:2")
    given, rows = parser.parse_args(), []
    for name in given.names:
        model = train(
            given.covers, given.out / name, name, **EMBEDDING, minutes=given.minutes, split=given.split
        )
        figures = evaluate(model, given.covers, **EMBEDDING).metrics
        accuracy, low, high = (100 * value for value in figures["accuracy"])
        rows.append(
            {
                "network": f"`{name}`",
                "accuracy, %": f"{accuracy:.1f}",
                "95% interval": f"{low:.0f} to {high:.0f}",
                "AUC": f"{figures['auc'].value:.3f}",
                "steps": str(model.card["steps"]),
            }
        )
    print(table(rows))


if __name__ == "__main__":
    main()
