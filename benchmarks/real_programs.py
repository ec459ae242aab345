"""Times other libraries' programs as they are and under `in_place`, and compares their results."""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from pathlib import Path

import jax
from programs import DRIVERS
from programs.driver import TOLERANCE, Driver, Run, difference, unchanged
from tqdm import tqdm

import stateops as so

MAX_ROUNDS = 50


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The seconds of a call, and of the first call, which compiles."""

    program: str
    plain: float
    in_place: float
    plain_first: float
    in_place_first: float
    difference: float

    def row(self) -> str:
        if self.difference == 0:
            results = "equal"
        elif self.difference <= TOLERANCE:
            results = f"within {self.difference:.0e}"
        else:
            results = f"**differ by {self.difference:.0e}**"
        cells = (
            self.program,
            _duration(self.plain),
            _duration(self.in_place),
            f"{self.plain / self.in_place:.2f}",
            f"{self.plain_first:.1f} s, {self.in_place_first:.1f} s",
            results,
        )
        return f"| {' | '.join(cells)} |"


HEADER = """\
| Program | As it is | `in_place` | Speed-up | First call of each | Results |
| --- | --- | --- | --- | --- | --- |"""


def measure(driver: Driver, seconds: float) -> Measurement:
    """The two take turns for about `seconds`, and a time is the median of the turns."""
    plain, ours = driver(unchanged), driver(so.in_place)
    (plain_first, expected), (our_first, actual) = _timed(plain), _timed(ours)
    apart = difference(actual, expected)
    times: dict[Run, list[float]] = {plain: [], ours: []}
    deadline = time.perf_counter() + seconds
    for number in range(MAX_ROUNDS):
        for run in (plain, ours) if number % 2 else (ours, plain):
            times[run].append(_timed(run)[0])
        if time.perf_counter() > deadline:
            break
    medians = statistics.median(times[plain]), statistics.median(times[ours])
    return Measurement(str(driver.__doc__), *medians, plain_first, our_first, apart)


def _timed(run: Run) -> tuple[float, object]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=DRIVERS,
        default=list(DRIVERS),
        metavar="PROGRAM",
        help=", ".join(DRIVERS),
    )
    parser.add_argument("--seconds", type=float, default=30, help="how long to time each one")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\n{HEADER}", flush=True)
    found = {}
    for name in tqdm(options.only, unit="program", disable=None):
        found[name] = measure(DRIVERS[name], options.seconds)
        tqdm.write(found[name].row())
        sys.stdout.flush()
    if options.json:
        figures = {name: dataclasses.asdict(x) for name, x in found.items()}
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    if wrong := [name for name, x in found.items() if x.difference > TOLERANCE]:
        sys.exit(f"The results differ for {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
