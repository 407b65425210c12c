"""Prints the CPU tables of docs/benchmarks.md: `python -m benchmarks SUITE...`."""

import argparse
import re
import sys

import torch

from .cases import SUITES
from .measure import measure, table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="+", choices=SUITES)
parser.add_argument("--only", default="", help="cases whose name matches this regular expression")
parser.add_argument("--skip", action="append", default=[], help="a contender to leave out")
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()

torch.set_num_threads(arguments.threads)
for suite in arguments.suites:
    rows = []
    for case in SUITES[suite]():
        if re.search(arguments.only, case.name):
            rows.append(measure(case, arguments.rounds, skip=arguments.skip))
            print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print(f"{suite}\n\n{table(rows)}\n", flush=True)
