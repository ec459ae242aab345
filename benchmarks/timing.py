"""Timing several contenders side by side on a noisy machine."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

Run = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Row:
    """One figure, with the bound that it should keep, if it has one."""

    measure: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"<= {self.at_most:g}"
        return "" if self.at_least is None else f">= {self.at_least:g}"

    @property
    def verdict(self) -> str:
        if self.at_most is not None:
            return "met" if self.value <= self.at_most else "MISSED"
        return "" if self.at_least is None else "met" if self.value >= self.at_least else "MISSED"

    def line(self, width: int = 72) -> str:
        judged = f"{self.target:8} {self.verdict:7}"
        return f"{self.measure:{width}} {self.value:8.3f}  {judged}{self.detail}"


class Threaded:
    """Calls `fun(state)` again and again, each time on the state that it last returned."""

    def __init__(self, fun: Callable[[Any], Any], state: Any, calls: int = 1) -> None:
        self.fun, self.state, self.calls = fun, state, calls

    def advance(self) -> None:
        self.state = self.fun(self.state)

    def __call__(self) -> Any:
        for _ in range(self.calls):
            self.state = self.fun(self.state)
        return jax.block_until_ready(self.state)


def race(runs: dict[str, Run], rounds: int = 25, turn: float = 0.015) -> dict[str, float]:
    """The median seconds of a call of each contender.

    They take turns, so that a slow spell of the machine hits all alike. A turn starts with an
    untimed call that warms the caches, and lasts about `turn` seconds. Slow contenders skip rounds.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name, run in runs.items():
            if number % 5 and times[name][-1] > turn:
                continue
            run()
            samples, deadline = [], time.perf_counter() + turn
            while not samples or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                samples.append(time.perf_counter() - start)
            times[name].append(statistics.median(samples))
    return {name: statistics.median(samples) for name, samples in times.items()}


def show(times: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {t * 1e6:.3g} us" if t < 1e-3 else f"{name} {t * 1e3:.2f} ms"
        for name, t in times.items()
    )
