"""Progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Bar:
    """A bar with the time left. Without a terminal it prints a line now and then, for a log file."""

    def __init__(self, title: str, shown: bool = True) -> None:
        text = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}", markup=False)
        self._bar = Progress(
            *(text[0], BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), text[1]),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (shown and console.is_terminal),
        )
        self._task = self._bar.add_task(title, total=1, note="")
        self._title, self._logged = title, shown and not console.is_terminal
        self._last = time.monotonic()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: float, note: str = "") -> None:
        self._bar.update(self._task, completed=done, note=note)
        if self._logged and time.monotonic() - self._last > 15:
            self._last, left = time.monotonic(), self._bar.tasks[0].time_remaining or 0
            console.print(f"{self._title}: {done:.0%}, {left // 60:.0f}:{left % 60:02.0f} left  {note}")


def in_threads[Item, Result](
    work: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    shown: bool = True,
    ahead: int | None = None,
) -> Iterator[Result]:
    """`map` with a bar, on as many threads as torch has. Image coders and torch release the GIL.

    At most `ahead` results wait in memory; by default, eight for each thread.
    """
    threads = torch.get_num_threads()
    ahead = ahead or 8 * threads
    workers = max(1, min(threads, ahead, len(items)))

    def take_share() -> None:
        """Or each worker would start as many threads of torch's as there are workers."""
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(threads // workers)

    try:
        with Bar(title, shown) as bar, ThreadPoolExecutor(workers, initializer=take_share) as pool:
            for first in range(0, len(items), ahead):
                yield from pool.map(work, items[first : first + ahead])
                bar.update(min(1, (first + ahead) / len(items)))
    finally:
        torch.set_num_threads(torch.get_num_threads())  # the caller's own count, for threads that start later
