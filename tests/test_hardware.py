"""`benchmarks/hardware.py`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys

import hardware
import pytest


@pytest.mark.slow
def test_every_job_runs_from_any_folder(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "XLA_FLAGS")}
    environment["JAX_PLATFORMS"] = "cpu"
    subprocess.run([sys.executable, hardware.__file__], cwd=tmp_path, env=environment, check=True)
    report = json.loads((tmp_path / "hardware.json").read_text())
    assert report["checks"].keys() == hardware.CHECKS.keys() and not report["failures"]
    measures = " ".join(row["measure"] for row in report["rows"])
    for part in ("MiB, mosaic_gpu", "PagedKVCache, mosaic_gpu", "cuDNN", "idiom", "in place"):
        assert part in measures
    assert not any(row["verdict"] for row in report["rows"])


@pytest.mark.slow
def test_the_parent_leaves_the_device_to_the_jobs():
    code = "import hardware, jax._src.xla_bridge as x; exit(x.backends_are_initialized())"
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(hardware.__file__), check=True)


def test_a_job_that_crashes_or_hangs_loses_no_other_result(monkeypatch, tmp_path):
    path = tmp_path / "report.json"
    endings = {
        "crash": "os.kill(os.getpid(), 9)",
        "hang": "time.sleep(60)",
        "last": f"assert 'hang' in open({str(path)!r}).read()",
    }

    def command(job, passed):
        line = hardware.MARK + json.dumps({"checks": {job: f"ok after {len(passed)}"}})
        code = f"import os, time; print('noise'); print({line!r}, flush=True); {endings[job]}"
        return [sys.executable, "-S", "-c", code]

    monkeypatch.setattr(hardware, "command", command)
    hardware.run(list(endings), path, seconds=4)
    report = json.loads(path.read_text())
    assert report["checks"] == {"crash": "ok after 0", "hang": "ok after 1", "last": "ok after 2"}
    assert report["failures"] == {"crash": "exit status -9", "hang": "out of time"}
