"""One of two processes with two devices each: `two_processes.py PROCESS_ID PORT DIRECTORY`.

The test runs the same scenarios on a mesh of one device, and compares.
"""

import functools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import stateops as so


def spread(mesh, value, *spec):
    value = np.asarray(value)
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run(step, state, batches):
    """Threads `state`, and checks that each step kept the buffers of this process."""

    def buffers():
        arrays = [x for x in jax.tree.leaves(state) if isinstance(x.dtype, np.dtype)]
        return [
            shard.data.unsafe_buffer_pointer() for x in arrays for shard in x.addressable_shards
        ]

    state, first = step(state, *batches[0])
    outputs, before = [first], buffers()
    for batch in batches[1:]:
        old = state
        state, output = step(state, *batch)
        outputs.append(output)
        assert all(x.is_deleted() for x in jax.tree.leaves(old))
    assert buffers() == before
    return state, outputs


def training(mesh):
    @so.jit
    def step(state, x, y):
        key, noise = jax.random.split(state["key"])
        x = x + 0.1 * jax.random.normal(noise, x.shape)
        loss, (dw, db) = jax.value_and_grad(
            lambda w, b: ((x @ w + b - y) ** 2).mean(), argnums=(0, 1)
        )(state["w"], state["b"])
        return {
            "w": state["w"] - 0.1 * dw,
            "b": state["b"] - 0.1 * db,
            "average": 0.5 * (state["average"] + state["w"]),
            "losses": so.sequence_slice(loss[None], state["losses"], 1, 0, state["count"]),
            "count": state["count"] + 1,
            "key": key,
            "variables": so.assign_variable(state["variables"], 1, loss),
        }, loss

    w = spread(mesh, normal(0, 8, 4), "x")
    state = {
        "w": w,
        "average": w,
        "b": np.zeros(4, np.float32),
        "losses": jnp.full(4, np.nan),
        "count": 0,
        "key": jax.random.key(0),
        "variables": so.Resources({1: 0.0}),
    }
    batches = [[spread(mesh, normal(i, 8, width), "x") for width in (8, 4)] for i in range(3)]
    state, losses = run(step, state, batches)
    assert state["w"].sharding == w.sharding
    return {**state, "key": jax.random.key_data(state["key"])}, losses


def cache(mesh):
    @so.jit
    def step(state, rows, n):
        kv, ring = state
        kv = kv.append(rows, -rows, n)
        return (kv, ring.push(rows[:, 0, 0], 3)), kv.attend(rows, n)

    sharding = NamedSharding(mesh, P("x"))
    kv = so.KVCache.create(4, 5, 2, 4, sharding=sharding)
    ring = so.RingBuffer.create(8, np.zeros(4, np.float32), sharding=sharding)
    n = spread(mesh, np.int32([1, 0, 2, 1]), "x")
    batches = [(spread(mesh, normal(i, 4, 2, 2, 4), "x"), n) for i in range(3)]
    (kv, ring), outputs = run(step, (kv, ring), batches)
    assert kv.stored_k.sharding.is_equivalent_to(sharding, 4)
    eager = kv.truncate(n).append(batches[0][0], batches[0][0], n)
    return kv, ring, outputs, eager, ring.sample(jax.random.key(0), 2)


def operators(mesh):
    def rows(seed=0):
        return spread(mesh, normal(seed, 16, 4), "x")

    table = np.int32([[3, 0, 5, 2], [0, 9, 4, 1], [2, 0, 7, 13]])
    indices = [spread(mesh, vector, "x") for vector in table]
    replicated = [spread(mesh, vector) for vector in table]
    weak = jax.jit(lambda: jnp.full((16, 4), 2.0), out_shardings=rows().sharding)()
    nans = np.full((16, 4), np.nan, np.float32)
    variables = so.assign_variable(so.Resources({"a": 1}), spread(mesh, [7]), rows())
    try:
        so.sequence_slice(rows(), rows(), *replicated[:2], replicated[2] + 2)
    except IndexError as error:
        assert "segment 3" in str(error)
    else:
        raise AssertionError("Every process can read replicated indices, and must check them.")
    return {
        "assign": so.assign([rows(), rows(), rows()], [spread(mesh, nans), weak, nans]),
        "assign_inplace": so.assign_inplace([rows(), rows()], [rows(1), jnp.asarray(nans)]),
        "dtypes": [so.assign(spread(mesh, x, "x"), x) for x in map(nans.astype, ("c8", "f2"))],
        "assign_value": so.assign_value((2, 2), indices[0]),
        "variables": so.read_variable(variables, spread(mesh, 7)),
        "sequence_slice": so.sequence_slice(rows(), rows(1), *indices),
        "known indices": so.sequence_slice(normal(0, 16, 4), rows(1), *replicated),
        "raise": so.sequence_slice(rows(), rows(1), *indices, mode="raise"),
        "inplace": so.sequence_slice_inplace(*[rows()] * 2, *indices),
        "gradient": jax.grad(lambda x: so.sequence_slice(x, x, *indices).sum())(rows()),
        "tensor_remap": [
            so.tensor_remap(x, NamedSharding(mesh, P(None, "x"))) for x in (rows(), nans)
        ],
        "unpack": so.unpack(rows(), indices[0], 5),
    }


SCENARIOS = training, cache, operators


def main(process, port, directory):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen on the address of the host's name, and JAX has no option for it.
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",  # detection can call a cloud's metadata address
        initialization_timeout=60,
        shutdown_timeout_seconds=30,
    )
    import orbax.checkpoint as ocp

    mesh = Mesh(jax.devices(), "x", axis_types=(AxisType.Auto,))
    assert not spread(mesh, np.zeros(4), "x").is_fully_addressable
    results = {scenario.__name__: scenario(mesh) for scenario in SCENARIOS}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "cache", results["cache"][:2])
    whole = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))(results)
    (directory / f"{process}.pickle").write_bytes(pickle.dumps(jax.device_get(whole)))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
