"""What `in_place` itself costs, as the program grows."""

import gc
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from timing import Row, show

import stateops as so
from stateops._dispatch.target import Target
from stateops._rewrite.driver import rewrite

BUFFER = jax.ShapeDtypeStruct((1024, 64), jnp.float32)
Step = Callable[[list[Array], Array, int], list[Array]]


def _masked(x: Array, i: Array) -> Array:
    return jnp.where(i > 0, x.at[i].set(1), x)


def _buffers(xs: list[Array], i: Array, n: int) -> list[Array]:
    return [_masked(x, i) for x in xs]


def _masked_writes(xs: list[Array], i: Array, n: int) -> list[Array]:
    (x,) = xs
    for k in range(n):
        x = _masked(x, i + k)
    return [x]


def _swaps(xs: list[Array], i: Array, n: int) -> list[Array]:
    (x,), row = xs, jnp.ones(64)
    for k in range(n):
        x, row = x.at[i + k].set(row), x[i + k]
    return [x.at[0].set(row)]


def _equations(xs: list[Array], i: Array, n: int) -> list[Array]:
    for k in range(10 * n):
        i = i * 3 + k
    return [_masked(xs[0], i)]


PROGRAMS: dict[str, Step] = {
    "buffers": _buffers,
    "masked writes": _masked_writes,
    "reads and writes": _swaps,
    "equations": _equations,
}


def _nested(kind: str, n: int, depth: int) -> Callable[[list[Array], Array], list[Array]]:
    if not depth:
        return lambda xs, i: PROGRAMS[kind](xs, i, n)
    inner = _nested(kind, n, depth - 1)
    if depth % 3 == 0:
        return lambda xs, i: lax.cond(i > 1, inner, lambda xs, i: xs, xs, i)
    return lambda xs, i: lax.fori_loop(
        0, i if depth % 3 == 1 else 2, lambda k, xs: inner(xs, k), xs
    )


def program(kind: str, n: int, depth: int) -> ClosedJaxpr:
    """A program with `n` of this kind of thing, inside `depth` loops and branches."""
    return jax.make_jaxpr(_nested(kind, n, depth))([BUFFER] * (n if kind == "buffers" else 1), 1)


def _seconds(run: Callable[[], object], tries: int = 3) -> float:
    times = []
    for _ in range(tries):
        gc.collect()
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def _to_rewrite(jaxpr: ClosedJaxpr) -> float:
    return _seconds(lambda: rewrite(jaxpr, Target("cpu")))


def growth() -> Iterator[Row]:
    """The processor time of the pass alone."""
    for kind in PROGRAMS:
        for depth in (0, 3, 6):
            times = {str(n): _to_rewrite(program(kind, n, depth)) for n in (40, 400)}
            measure = f"the pass at 10 times the {kind}, at depth {depth}"
            yield Row(measure, times["400"] / times["40"], 12, detail=show(times))


def compilation() -> Iterator[Row]:
    """The processor time to trace and compile 400 buffers that each need a rewrite."""

    def compile_with(transform: Callable) -> None:
        jax.clear_caches()
        step = jax.jit(transform(_nested("buffers", 400, 0)), donate_argnums=0)
        step.lower([BUFFER] * 400, 1).compile()

    times = {
        "as it is": _seconds(lambda: compile_with(lambda fun: fun), tries=2),
        "in place": _seconds(lambda: compile_with(so.in_place), tries=2),
    }
    ratio = times["in place"] / times["as it is"]
    yield Row("400 buffers: to compile, in place / as it is", ratio, 1.5, detail=show(times))
