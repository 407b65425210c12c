"""The same cases under pytest-benchmark, one group a case. `-k` picks among them."""

import pytest

from .cases import SUITES

RUNS = [
    pytest.param(case.name, who, build, id=f"{suite}: {case.name}: {who}")
    for suite, cases in SUITES.items()
    for case in cases()
    for who, build in case.contenders.items()
]


@pytest.mark.parametrize(("case", "who", "build"), RUNS)
def test_speed(benchmark, case, who, build):
    benchmark.group, benchmark.name = case, who
    call = build()
    call()  # compiles
    benchmark(call)
