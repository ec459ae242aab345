"""`at` and `packed_map`: whether their cost follows the rows that they touch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import Row, Threaded, race, show

import stateops as so

ROWS, WIDTH, CALLS = 16_384, 128, 10

FORMS: dict[str, Callable[..., Any]] = {
    "get": lambda x, ids, rows, where: (x, so.at(x)[ids].get()),
    "set": lambda x, ids, rows, where: (so.at(x)[ids].set(rows, where=where), None),
    "add": lambda x, ids, rows, where: (so.at(x)[ids].add(rows, where=where), None),
    "swap": lambda x, ids, rows, where: so.at(x)[ids].swap(rows, where=where),
    "apply": lambda x, ids, rows, where: (so.at(x)[ids].apply(jnp.cos, where=where), None),
}


def _threaded(fun: Callable[..., Any], rows: int, *args: Array) -> Threaded:
    step = jax.jit(fun, donate_argnums=0)
    return Threaded(lambda x: step(x, *args)[0], jnp.zeros((rows, WIDTH)), CALLS)


def _compare(label: str, runs: dict[str, Threaded], at_most: float | None) -> Row:
    """The first run's time over the second's, once their results are checked equal."""
    np.testing.assert_array_equal(*(run()[:ROWS] for run in runs.values()))
    times = {name: seconds / CALLS for name, seconds in race(runs, rounds=40).items()}
    first, second = times.values()
    return Row(label, first / second, at_most, detail=show(times))


def at() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    ids, rows = jnp.asarray(rng.choice(ROWS, 1024, replace=False)), jnp.ones((1024, WIDTH))
    for name, form in FORMS.items():
        args = ids[:32], rows[:32], ids[:32] % 4 > 0
        runs = {f"{times} x": _threaded(form, ROWS * times, *args) for times in (10, 1)}
        yield _compare(f"at.{name} of 32 rows: at 10 x the buffer / at 1 x", runs, 1.5)
    writes = {
        "at": lambda x, i, row: (so.at(x)[i].set(row), None),
        ".at[].set": lambda x, i, row: (x.at[i].set(row), None),
    }
    for label, part in {"one row": 0, "32 rows": slice(32), "1,024 rows": slice(1024)}.items():
        runs = {name: _threaded(f, ROWS, ids[part], rows[part]) for name, f in writes.items()}
        yield _compare(f"at.set of {label} / a donated .at[].set", runs, 1.2 if part == 0 else None)


def _recurrence(at: Callable[..., Any], xs: Array) -> Array:
    def body(buffer: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        i, x = step
        return at(buffer)[i].set(jnp.tanh(at(buffer)[i // 2].get() + x)), None

    return lax.scan(body, jnp.zeros_like(xs), (jnp.arange(len(xs)), xs))[0].sum()


def _squares(xs: Array) -> Array:
    return so.packed_map(lambda x, _: x * x, xs, jnp.full(len(xs) // 8, 8), 8, 4).sum()


def gradients() -> Iterator[Row]:
    losses = {
        "a scan that reads and writes": (
            functools.partial(_recurrence, so.at),
            functools.partial(_recurrence, lambda x: x.at),
            240,
        ),
        "packed_map": (_squares, lambda xs: (xs * xs).sum(), 4000),
    }
    for label, (loss, reference, size) in losses.items():
        gradient = jax.jit(jax.grad(loss))
        inputs = {f"{n} x": jax.random.normal(jax.random.key(0), (size * n, 32)) for n in (10, 1)}
        for xs in inputs.values():
            np.testing.assert_allclose(gradient(xs), jax.grad(reference)(xs), rtol=1e-3, atol=1e-4)
        times = race(
            {k: lambda f=gradient, x=x: f(x).block_until_ready() for k, x in inputs.items()}
        )
        ratio = times["10 x"] / times["1 x"]
        yield Row(f"grad of {label}: at 10 x the size / at 1 x", ratio, 15, detail=show(times))
