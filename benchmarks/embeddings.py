"""A training step on a large table: stock Optax under `in_place`, by hand, and in PyTorch."""

import functools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from timing import Row, Threaded, race, show

import stateops as so
from stateops.optax import lazy

ROWS, WIDTH, RATE = 500_000, 64, 0.01
OPTIMISERS = {"SGD": optax.sgd(RATE), "Adagrad": optax.adagrad(RATE), "lazy Adam": optax.adam(RATE)}

State = tuple[Array, optax.OptState]
Step = Callable[[State, Array], State]


def _loss(rows: Array) -> Array:
    return jnp.sum((rows - 1) ** 2)


def dense(name: str) -> Step:
    """The step as anyone would write it."""
    tx = lazy(OPTIMISERS[name]) if "lazy" in name else OPTIMISERS[name]

    def step(state: State, ids: Array) -> State:
        table, moments = state
        updates, moments = tx.update(jax.grad(lambda x: _loss(x[ids]))(table), moments, table)
        return optax.apply_updates(table, updates), moments

    return step


def by_hand(name: str) -> Step:
    """Gathers the distinct rows of the state, runs Optax on those, and scatters them back."""

    def step(state: State, ids: Array) -> State:
        distinct, where = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=ROWS)
        rows, moments = jax.tree.map(lambda x: x[distinct] if x.ndim else x, state)
        gradient = jax.grad(lambda x: _loss(x[where]))(rows)
        updates, moments = OPTIMISERS[name].update(gradient, moments, rows)

        def put(x: Array, new: Array) -> Array:
            return x.at[distinct].set(new, mode="drop") if x.ndim else new

        return jax.tree.map(put, state, (rows + updates, moments))

    return step


def _table(rows: int) -> Array:
    return jnp.tile(np.random.default_rng(0).standard_normal((1000, WIDTH), "f"), (rows // 1000, 1))


def _batches(lookups: int, skewed: bool) -> list[np.ndarray]:
    """Sixteen batches, so that the rows aren't all in the processor's cache."""
    rng, shape = np.random.default_rng(0), (16, lookups)
    if skewed:
        ids = rng.permutation(ROWS)[(rng.zipf(1.1, shape) - 1) % ROWS]
    else:
        ids = rng.integers(0, ROWS, shape)
    return list(ids.astype(np.int32))


def _in_jax(step: Step, name: str, batches: list[np.ndarray], rows: int = ROWS) -> Threaded:
    compiled, table = jax.jit(step, donate_argnums=0), _table(rows)
    arrays = [jnp.asarray(ids) for ids in batches]
    state = table, OPTIMISERS[name].init(table)
    return Threaded(lambda state: functools.reduce(compiled, arrays, state), state)


def _in_pytorch(name: str, batches: list[np.ndarray]) -> Callable[[], tuple[np.ndarray]]:
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    weights = torch.from_numpy(np.array(_table(ROWS)))
    layer = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    make = {
        "SGD": torch.optim.SGD,
        "Adagrad": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
        "lazy Adam": torch.optim.SparseAdam,
    }
    optimizer, tensors = make[name](layer.parameters(), lr=RATE), list(map(torch.tensor, batches))

    def run() -> tuple[np.ndarray]:
        for ids in tensors:
            optimizer.zero_grad()
            ((layer(ids) - 1) ** 2).sum().backward()
            optimizer.step()
        return (layer.weight.detach().numpy(),)

    return run


def _per_step(times: dict[str, float]) -> dict[str, float]:
    return {name: seconds / 16 for name, seconds in times.items()}


def peers() -> Iterator[Row]:
    """Needs PyTorch."""
    for name in OPTIMISERS:
        for lookups, skewed in ((512, False), (512, True), (8192, False), (8192, True)):
            yield from _against_peers(name, lookups, skewed)


def _against_peers(name: str, lookups: int, skewed: bool) -> Iterator[Row]:
    batches = _batches(lookups, skewed)
    runs = {
        "ours": _in_jax(so.in_place(dense(name)), name, batches),
        "by hand": _in_jax(by_hand(name), name, batches),
        "PyTorch": _in_pytorch(name, batches),
    }
    # SGD diverges on a row that a batch names over a hundred times, so compare the others.
    stable = np.flatnonzero(np.bincount(np.concatenate(batches)) < 16 * 50)
    ours, *others = (np.array(run()[0])[stable] for run in runs.values())
    for other in others:
        np.testing.assert_allclose(ours, other, rtol=1e-3, atol=5e-3)
    times = _per_step(race(runs, rounds=10, turn=0.2))
    label = f"{name}, {lookups} {'skewed' if skewed else 'uniform'} lookups"
    yield Row(f"{label}: PyTorch / ours", times["PyTorch"] / times["ours"], at_least=1.5)
    yield Row(f"{label}: ours / by hand", times["ours"] / times["by hand"], 1, detail=show(times))


def growth() -> Iterator[Row]:
    batches = _batches(512, skewed=False)
    for name in OPTIMISERS:
        step = so.in_place(dense(name))
        runs = {f"{n} x": _in_jax(step, name, batches, n * ROWS) for n in (10, 1)}
        runs["as it is"] = _in_jax(dense(name), name, batches[:1])
        times = race(runs, rounds=10, turn=0.1)
        times |= _per_step({key: times[key] for key in ("10 x", "1 x")})
        ratio = times["10 x"] / times["1 x"]
        yield Row(f"{name}: at 10 times the table", ratio, 1.5, detail=show(times))
        compiled = jax.jit(step, donate_argnums=0).lower(runs["10 x"].state, batches[0]).compile()
        share = compiled.memory_analysis().temp_size_in_bytes / (10 * ROWS * WIDTH * 4)
        yield Row(f"{name}: its temporaries / the table", share, 0.01)


def traffic() -> Iterator[Row]:
    """The bytes in the collectives of a data-parallel step, in a process with eight devices."""
    output = subprocess.run([sys.executable, __file__], capture_output=True, check=True, text=True)
    for line in output.stdout.splitlines():
        label, small, large = line.rsplit(",", 2)
        measure = f"{label}: bytes sent at 10 times the table"
        yield Row(measure, int(large) / int(small), 1, detail=f"{small} bytes")


def _bytes_sent(name: str, devices: int, spec: jax.P, rows: int) -> int:
    mesh = jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))

    def placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(sharding=jax.NamedSharding(mesh, spec if x.shape else jax.P()))

    table = jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32)
    state = jax.tree.map(placed, (table, jax.eval_shape(OPTIMISERS[name].init, table)))
    ids = jax.ShapeDtypeStruct((512,), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P("data")))
    text = jax.jit(so.in_place(dense(name)), donate_argnums=0).lower(state, ids).compile().as_text()
    results = re.findall(r" = (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", text)
    shapes = re.findall(r"(pred|\w32)\[([\d,]*)\]", " ".join(results))
    return sum(
        (1 if kind == "pred" else 4) * int(np.prod([int(n) for n in shape.split(",") if n]))
        for kind, shape in shapes
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for devices in (2, 4, 8):
        for place, spec in (("replicated", jax.P()), ("sharded by rows", jax.P("data"))):
            sizes = (_bytes_sent("lazy Adam", devices, spec, n * ROWS) for n in (1, 10))
            print(f"lazy Adam on {devices} devices, {place}", *sizes, sep=",")
