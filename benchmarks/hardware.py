"""Checks every implementation against NumPy on the device at hand, and then times them.

It needs no install and no network. Each job has a process of its own, so a crash loses only the
rest of that job, and the JSON file is rewritten after every result.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# None of these starts a back end, which would take the device from the jobs.
import jax
from timing import Row

from stateops._cli.check import _checks

CHECKS = {name: check for name, check in _checks() if name != "speed"}
KERNELS = sorted((x for x in CHECKS if '"' in x), key=lambda name: "mosaic_gpu" not in name)
TIMINGS = ["bandwidth", "decoding", "users_sizes", "in_place"]
TIMINGS += ["more_attention", "users_sizes_in_float32"]
JOBS = [*KERNELS, "operators", *TIMINGS]
MARK = "result: "  # libraries print to the same stream


def results(job: str, passed: list[str]) -> Iterator[dict[str, Any]]:
    """Runs `job` in this process."""
    yield {"device": jax.devices()[0].device_kind}
    if job in TIMINGS:
        import accelerator

        for row in getattr(accelerator, job)(passed):
            untargeted = {"at_most": None, "at_least": None} if accelerator.REHEARSAL else {}
            yield {"row": dataclasses.asdict(row) | untargeted}
    else:
        for name in [job] if job in KERNELS else [x for x in CHECKS if x not in KERNELS]:
            yield {"checks": {name: CHECKS[name]() or "ok"}}


def command(job: str, passed: list[str]) -> list[str]:
    return [sys.executable, __file__, "--job", job, "--passed", *passed]


def results_apart(job: str, passed: list[str], seconds: float) -> Iterator[dict[str, Any]]:
    """Runs `job` in a new process for at most `seconds`."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command(job, passed), stdout=subprocess.PIPE, stderr=errors, text=True
        ) as child,
    ):
        timer = threading.Timer(seconds, child.kill)
        timer.daemon = True
        timer.start()
        yield from (json.loads(x[len(MARK) :]) for x in child.stdout if x.startswith(MARK))
        child.wait()
        cause = "out of time" if timer.finished.is_set() else f"exit status {child.returncode}"
        timer.cancel()
        errors.seek(0)
        if child.returncode:
            yield {"failures": {job: f"{cause}\n{errors.read()[-4000:]}".strip()}}


def run(jobs: list[str], path: Path, seconds: float) -> dict[str, Any]:
    """A job gets at most a quarter of `seconds`, so one that hangs leaves time for others."""
    report: dict[str, Any] = {"jax": jax.__version__, "checks": {}, "rows": [], "failures": {}}
    end, draft = time.monotonic() + seconds, path.with_name(f"{path.name}.part")
    for job in jobs:
        passed = [name for name, said in report["checks"].items() if said.startswith("ok")]
        for result in results_apart(job, passed, min(end - time.monotonic(), seconds / 4)):
            if "row" in result:
                row = Row(**result["row"])
                report["rows"].append(result["row"] | {"verdict": row.verdict})
                print(row.line(), flush=True)
            for part, prefix in (("checks", ""), ("failures", "FAILED: ")):
                for name, said in result.get(part, {}).items():
                    report[part][name] = said
                    print(f"{name:29}{prefix}{said}", flush=True)
            report["device"] = result.get("device", report.get("device"))
            draft.write_text(json.dumps(report, indent=2) + "\n")
            draft.replace(path)
    return report


def main() -> int:
    """Returns 1 if a job failed or ran out of time. A missed target is only reported."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("hardware.json"))
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all jobs")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of jobs")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--passed", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        for result in results(options.job, options.passed):
            print(MARK + json.dumps(result, default=float), flush=True)
        return 0
    jobs = [job for job in JOBS if any(part in job for part in options.only)]
    if not jobs:
        parser.error(f"--only matches none of: {', '.join(JOBS)}")
    report = run(jobs, options.json, options.seconds)
    judged = [row["verdict"] for row in report["rows"] if row["verdict"]]
    met = f"{judged.count('met')} of {len(judged)} targets met"
    met = "the times are only a rehearsal" if report["device"] == "cpu" else met
    print(f"{report['device']}: {len(report['failures'])} jobs failed, {met}. See {options.json}.")
    return int(bool(report["failures"]))


if __name__ == "__main__":
    sys.exit(main())
