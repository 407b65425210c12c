"""Times a case's contenders side by side, and lays the results out as a Markdown table."""

import ctypes
import gc
import os
import re
import statistics
import time
from pathlib import Path

import torch

from .cases import FLOOR, OURS


def seconds(call, repeats=1):
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def peak_megabytes(call):
    """What one call adds at its peak: allocated device memory on a GPU, else Linux's resident set."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def high_water():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    call()
    return high_water() - before


def measure(case, rounds=5, slot=0.1, skip=()):
    """A table row. Contenders take turns, so a change in the machine's pace reaches them all."""
    calls = {who: build() for who, build in case.contenders.items() if who not in skip}
    repeats = {}
    for who, call in calls.items():
        call()  # compiles
        repeats[who] = max(1, round(slot / seconds(call)))
    times = {who: [] for who in calls}
    for _ in range(rounds):
        for who, call in calls.items():
            time.sleep(slot / 2)  # lets the last contender's threads stop spinning
            if repeats[who] > 1:
                call()
            times[who].append(seconds(call, repeats[who]))
    median = {who: statistics.median(values) * 1e3 for who, values in times.items()}
    row = {"case (ms)": case.name} | {who: figure(ms) for who, ms in median.items()}
    for ours in (who for who in calls if who.startswith(OURS)):  # each against the peers of its precision
        kind = ours.removeprefix(OURS)
        peers = [who for who in calls if who not in (ours, FLOOR) and who.endswith("bfloat16") == bool(kind)]
        if peers:
            row[f"speed-up{kind}"] = f"{figure(min(map(median.get, peers)) / median[ours], 2)}x"
    if "eager" in calls and "tcmalloc" not in os.environ.get("LD_PRELOAD", ""):  # which keeps freed memory
        for who in (who for who in calls if who.startswith(OURS) or who == "eager"):
            row[f"peak MB, {who}"] = f"{peak_megabytes(calls[who]):.0f}"
    return row


def figure(value, digits=3):
    return f"{value:.0f}" if value >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")


def table(rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    names.sort(key=lambda name: name.startswith(("speed-up", "peak")))
    lines = [names, ["---"] + ["---:"] * (len(names) - 1), *([row.get(n, "") for n in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
