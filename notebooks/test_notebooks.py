"""Runs the notebooks, and interrupts a `Store`, in real Jupyter kernels."""

import re
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_from_top_to_bottom_and_plots(path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": HERE}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    errors = "".join(output["text"] for output in outputs if output.get("name") == "stderr")
    assert not re.sub(r"stateops: judging program .*?\r", "", errors).strip()
    if "long_loop" in path.stem:
        text = "".join(output.get("text", "") for output in outputs)
        plain, logged, _, accuracy = map(int, re.findall(r"(\d+)(?: MiB|%)", text))
        assert plain > 2048 > 20 * logged and accuracy > 60
    if "hidden_copy" in path.stem:
        assert re.search(r"In\[1\]:\d+", outputs[0]["data"]["text/plain"])
        report = notebook.cells[-3].outputs[-1]["data"]
        assert "in mctx/" in report["text/plain"] and "<details open" in report["text/html"]
        assert "in_place_all would cure" in report["text/plain"]


SET_UP = """
import jax.numpy as jnp, numpy as np, stateops as so
store = so.Store([jnp.zeros(64) for _ in range(20)])
step = so.jit(lambda state: ([x + 1 for x in state], None))
store.run(step)
seen = 1
"""
CHECK = """
counts = np.unique(np.array(store.state))
assert len(counts) == 1 and counts[0] > seen
seen = counts[0]
"""


def test_the_stop_button_leaves_a_store_whole():
    kernel, client = start_new_kernel()
    try:
        assert client.execute_interactive(SET_UP, timeout=120)["content"]["status"] == "ok"
        for attempt in range(10):

            def interrupt(message, attempt=attempt):
                if message["msg_type"] == "stream":
                    time.sleep(0.01 * attempt)
                    kernel.interrupt_kernel()

            loop = "store.run(step)\nprint('looping', flush=True)\nwhile True: store.run(step)"
            reply = client.execute_interactive(
                loop, timeout=60, output_hook=interrupt, stop_on_error=False
            )
            assert reply["content"]["ename"] == "KeyboardInterrupt"
            assert client.execute_interactive(CHECK, timeout=60)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


MASKED = """
%load_ext stateops
import jax, jax.numpy as jnp, stateops as so, time
mask = jax.jit(lambda x, i: jnp.where(jnp.arange(256)[:, None] == i, 1.0, x), donate_argnums=0)
def run(): return float(mask(jnp.zeros((256, 128)), 3).sum())
"""


def test_the_magics_run_a_cell_as_it_runs_without_them():
    kernel, client = start_new_kernel()

    def execute(cell):
        messages = []

        def receive(message):
            messages.append(message["content"])
            if message["content"].get("text") == "waiting\n":
                kernel.interrupt_kernel()

        reply = client.execute_interactive(
            cell, timeout=120, output_hook=receive, stop_on_error=False
        )
        shown = [x["data"]["text/plain"] for x in messages if "data" in x]
        errors = [x["ename"] for x in messages if x.get("traceback")]
        return reply["content"]["status"], shown, errors

    try:
        assert execute(MASKED) == ("ok", [], [])
        status, (value, report), _ = execute("%%explain found\ntotal = run()\ntotal")
        assert (status, value) == ("ok", "128.0") and "FAILS for 1 of 1" in report
        assert re.search(r"In\[1\]:\d", report)
        assert execute("found.ok, total")[1] == ["(False, 128.0)"]
        cured = "%%in_place\nwith so.explain_all() as found: total = run()\nfound.ok, total"
        assert execute(cured) == ("ok", ["(True, 128.0)"], [])
        assert execute("%%explain --min-bytes 1000000 found\nrun();")[1][0].startswith("No program")

        wait = "print('waiting', flush=True); time.sleep(60)"
        for end, error in (("1 / 0", "ZeroDivisionError"), (wait, "KeyboardInterrupt")):
            status, (report,), errors = execute(f"%%explain\nrun()\n{end}")
            assert (status, errors) == ("error", [error]) and "FAILS for 1 of 1" in report
        assert execute("%%in_place\n1 / 0") == ("error", [], ["ZeroDivisionError"])
        assert execute("%%explain --nonsense\nrun()")[:2] == ("error", [])
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
