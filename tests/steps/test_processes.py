import pickle
import socket

import children
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from children import two_processes
from helpers import assert_bits, mesh_of

import stateops as so


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    # Every scenario shares one pair of processes, which are slow to start.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children.run(*(["two_processes.py", process, port, tmp_path] for process in range(2)))
    first, second = (pickle.loads((tmp_path / f"{i}.pickle").read_bytes()) for i in range(2))
    jax.tree.map(assert_bits, first, second)

    alone = {run.__name__: run(mesh_of((1,))) for run in two_processes.SCENARIOS}
    jax.tree.map(assert_bits, first["operators"], alone["operators"])
    jax.tree.map(assert_bits, first["cache"][:2], alone["cache"][:2])

    def assert_close(path, actual, expected):
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(
            actual, np.array(expected), 1e-5, 1e-6, err_msg=name, strict=True
        )

    jax.tree.map_with_path(assert_close, first, alone)

    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path / "cache", alone["cache"][:2])
    jax.tree.map(assert_bits, restored, first["cache"][:2])


def test_assign_value_takes_values_sharded_on_an_explicit_axis():
    mesh = mesh_of(explicit=True)
    values = two_processes.spread(mesh, np.int32([1, 2, 3, 4]), "x")
    with jax.set_mesh(mesh):
        assert jax.jit(lambda x: so.assign_value((2, 2), x))(values).tolist() == [[1, 2], [3, 4]]
