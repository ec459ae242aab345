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
    assert not [output for output in outputs if output.get("name") == "stderr"]
    if "hidden_copy" in path.stem:
        assert re.search(r"In\[1\]:\d+", outputs[0]["data"]["text/plain"])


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
