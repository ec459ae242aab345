"""Scripts that the tests run in processes of their own."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
TIMEOUT = 180


def run(*commands, returncode=0):
    """Runs each `[script, *arguments]` at once, and kills the rest as soon as one goes wrong."""
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env |= {"PYTHONPATH": str(HERE.parent.parent), "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
        running = []
        for script, *arguments in commands:
            argv = [sys.executable, "-W", "error::UserWarning", HERE / script, *map(str, arguments)]
            running.append(
                stack.enter_context(subprocess.Popen(argv, env=env, stdout=log, stderr=log))
            )
            stack.callback(running[-1].kill)
        deadline = time.monotonic() + TIMEOUT
        codes = {None}
        while None in codes and codes <= {None, returncode} and time.monotonic() < deadline:
            time.sleep(0.05)
            codes = {child.poll() for child in running}
        log.seek(0)
        assert codes == {returncode}, log.read()
