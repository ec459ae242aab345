"""What `in_place` gains on code that is changed in no other way, and what it costs on the rest."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import traps
from jax import Array, lax
from programs.driver import difference
from timing import Row, Threaded, race, show

import stateops as so

ROWS = 4096  # 2 MiB of float32
CURED = (
    *("evicted row", "old buffer read", "grad of scan", "scan xs and ys", "restacked layers"),
    *("layers put back", "vmap of cond", "vmap of while", "mask", "mask in a branch"),
    *("where of buffers", "float32 round trip", "fp8"),
)
Step = Callable[..., tuple[Any, Any]]


def runner(step: Step, state: Any, *args: Any) -> Threaded:
    compiled = jax.jit(step, donate_argnums=0)
    return Threaded(lambda x: compiled(x[0], *args), (jax.tree.map(jnp.copy, state), None))


def _assert_close(x: Array, y: Array) -> None:
    """Equal but for the order of sums and the fusing of a multiply with an add."""
    np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5)


def _versus(step: Step, state: Any, *args: Any) -> dict[str, float]:
    """The times of `step` as it is and in place, once their results have been compared."""
    runs = {"as it is": step, "in place": so.in_place(step)}
    runs = {name: runner(fun, state, *args) for name, fun in runs.items()}
    jax.tree.map(_assert_close, *(run() for run in runs.values()))
    return race(runs, rounds=15)


def _gain(measure: str, times: dict[str, float], at_least: float | None) -> Row:
    gain = times["as it is"] / times["in place"]
    return Row(f"{measure}: speed-up", gain, at_least=at_least, detail=show(times))


def _normal(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def trap_arguments(name: str, rows: int) -> tuple[Any, Array, Array]:
    types = traps.TRAPS[name].inputs(rows)[0]
    state = jax.tree.map(lambda x: _normal(*x.shape).astype(x.dtype), types)
    return state, jnp.int32(5), _normal(traps.WIDTH)


def cured_traps() -> Iterator[Row]:
    for name in CURED:
        trap, runs = traps.TRAPS[name], {}
        for label, step, rows in (
            ("as it is", trap.faulty, 10 * ROWS),
            ("in place", so.in_place(trap.faulty), 10 * ROWS),
            ("by hand", trap.fixed, 10 * ROWS),
            ("small", so.in_place(trap.faulty), ROWS),
        ):
            runs[label] = runner(step, *trap_arguments(name, rows))
        jax.tree.map(np.testing.assert_array_equal, runs["as it is"](), runs["in place"]())
        times = race(runs, rounds=15, turn=0.01)
        ours = times["in place"]
        yield Row(f"{name}: at 10 times the buffer", ours / times["small"], 1.5)
        yield Row(f"{name}: in place / by hand", ours / times["by hand"], 1.3, detail=show(times))


class _Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        return x + nn.MultiHeadDotProductAttention(self.heads, decode=True)(x), None


def flax_decoding(slots: int, heads: int) -> tuple[Any, ...]:
    """A step and its arguments: Flax's cache under `nn.scan`, with 12 layers of 2,048 rows."""
    stack = nn.scan(_Block, {"params": 0, "cache": 0}, split_rngs={"params": True}, length=12)
    model, whole = stack(heads), jax.ShapeDtypeStruct((slots, 2048, 64 * heads), jnp.float32)
    types = jax.eval_shape(model.init, jax.random.key(0), whole, None)
    params = jax.tree.map(lambda x: _normal(*x.shape) / 32, types["params"])
    cache = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types["cache"])

    def step(cache: Any, params: Any, x: Array) -> tuple[Any, Array]:
        (y, _), new = model.apply({"params": params, "cache": cache}, x, None, mutable="cache")
        return new["cache"], y

    return step, cache, params, _normal(slots, 1, 64 * heads)


def decode() -> Iterator[Row]:
    for slots, heads in ((1, 8), (4, 2), (8, 1)):
        yield from _decode(slots, heads)


def _decode(slots: int, heads: int) -> Iterator[Row]:
    step, *args = flax_decoding(slots, heads)
    yield _gain(f"Flax decoding under nn.scan, {slots} x {heads} heads", _versus(step, *args), 2)
    size = sum(x.nbytes for x in jax.tree.leaves(args[0]))
    before, after = (
        jax.jit(f, donate_argnums=0).lower(*args).compile().memory_analysis().temp_size_in_bytes
        for f in (step, so.in_place(step))
    )
    detail = f"as it is {before / size:.2f}"
    yield Row("its temporaries / the cache", after / size, 0.25, detail=detail)


def replay() -> Iterator[Row]:
    import flashbax

    buffer = flashbax.make_flat_buffer(max_length=65_536, min_length=2, sample_batch_size=32)
    item = {"obs": _normal(128), "reward": jnp.ones(())}

    def step(state: Any, key: Array, item: Any) -> tuple[Any, Any]:
        batch = buffer.sample(state, key).experience
        return buffer.add(state, item), batch

    state = functools.reduce(buffer.add, [item] * 4, buffer.init(item))
    args = state, jax.random.key(0), item
    copies = not so.explain(step, *args).ok
    yield _gain("flashbax, sampling before adding", _versus(step, *args), 20 if copies else None)


def embedding_steps() -> dict[str, tuple[Any, ...]]:
    """Steps that train 32 rows of a table, and their arguments."""
    optimizer = optax.sgd(0.01)

    def loss(table: Array, ids: Array) -> Array:
        return jnp.sum(jnp.tanh(table[ids]) ** 2)

    def by_optax(table: Array, ids: Array) -> tuple[Array, None]:
        updates, _ = optimizer.update(jax.grad(loss)(table, ids), optimizer.init(table))
        return optax.apply_updates(table, updates), None

    def by_hand(table: Array, ids: Array, rate: Array) -> tuple[Array, None]:
        return table - rate * jax.grad(loss)(table, ids), None

    args = _normal(65_536, 128), jnp.asarray(np.random.default_rng(0).integers(0, 65_536, 32))
    return {
        "SGD on 32 rows of 65,536, by Optax": (by_optax, *args),
        "the same with a traced rate": (by_hand, *args, jnp.float32(0.01)),
    }


def gradients() -> Iterator[Row]:
    def recur(buffer: Array, rows: Array) -> Array:
        def write(buffer: Array, i: Array) -> tuple[Array, None]:
            return buffer.at[i].set(jnp.tanh(buffer[i - 1] + rows[i])), None

        return lax.scan(write, buffer, jnp.arange(len(rows)))[0].sum()

    for name, call in embedding_steps().items():
        yield _gain(name, _versus(*call), 20)
    times = _versus(jax.grad(recur, (0, 1)), _normal(1024, 128), _normal(1024, 128))
    yield _gain("grad of a scan that reads and writes 1,024 rows", times, None)


def _copy(x: Any) -> Any:
    return jax.new_ref(x[...]) if isinstance(x, jax.Ref) else jnp.copy(x)


def _third_party(built: Any, transform: Callable[[Any], Any]) -> tuple[Any, Threaded]:
    """The step under `jax.jit` with its state donated, whichever way its library compiles it."""
    where = built.state_argnums
    is_ref = any(isinstance(built.args[i], jax.Ref) for i in where)
    mutates = not is_ref and built.advance(built.args, [None] * 9) is built.args

    def is_traced(x: Any) -> bool:
        return isinstance(x, jax.Array | jax.Ref | np.ndarray)

    def traced(tree: Any) -> list[Any]:
        return list(filter(is_traced, jax.tree.leaves(tree)))

    def fill(like: Any, arrays: list[Any]) -> Any:
        rest = iter(arrays)
        return jax.tree.map(lambda x: next(rest) if is_traced(x) else x, like)

    def step(*arrays: list[Any]) -> tuple[Any, Any]:
        def call(*args: Any) -> tuple[Any, Any]:
            result = built.fun(*args)
            following = args if mutates else built.advance(args, result)
            if mutates or built.state_outnums is None:
                return [following[i] for i in where if not is_ref], result if mutates else None
            rest = [x for i, x in enumerate(result) if i not in built.state_outnums]
            return [following[i] for i in where], rest

        state, output = transform(call)(*map(fill, built.args, arrays))
        return [traced(x) for x in state], traced(output)

    compiled = jax.jit(step, donate_argnums=() if is_ref else where)
    arrays = [[_copy(x) for x in traced(tree)] for tree in built.args]

    def advance(last: Any) -> Any:
        for i, state in zip(where, last[0], strict=False):
            arrays[i] = state
        return compiled(*arrays)

    return functools.partial(compiled.lower, *arrays), Threaded(advance, ([], None))


def _cases(names: tuple[str, ...]) -> Iterator[Any]:
    from third_party import CASES

    return (case for case in CASES if case.name.startswith(names))


_REORDERED_SUM = 1e-6
_SIDES: dict[str, Any] = {"as it is": lambda fun: fun, "in place": so.in_place}


def unequal_results(built: Any) -> int:
    """The number of arrays that a step of the third-party suite returns otherwise in place.

    A sparse update may sum the gradients of a repeated id in another order.
    """
    results = (jax.tree.leaves(_third_party(built, side)[1]()) for side in _SIDES.values())
    pairs = zip(*results, strict=True)
    return sum(difference(x, y) > _REORDERED_SUM for x, y in pairs)


def third_party(names: tuple[str, ...] = ("",)) -> Iterator[Row]:
    """Every step of the suite gives equal results. The healthy ones should keep their time."""
    for case in _cases(names):
        built = case.build(1)
        runs = {name: _third_party(built, side)[1] for name, side in _SIDES.items()}
        yield Row(f"{case.name}: unequal results", unequal_results(built), 0)
        times = race(runs, rounds=15, turn=0.01)
        ratio, limit = times["in place"] / times["as it is"], None if case.faulty else 1.05
        yield Row(f"{case.name}: in place / as it is", ratio, limit, detail=show(times))


def third_party_compile(names: tuple[str, ...] = ("",)) -> Iterator[Row]:
    """The processor time to trace, lower and compile each healthy step: the least of two tries."""
    for case in (case for case in _cases(names) if not case.faulty):
        built, times = case.build(1), dict.fromkeys(_SIDES, np.inf)
        for name, side in [*_SIDES.items()] * 2:
            jax.clear_caches()
            lower, start = _third_party(built, side)[0], time.process_time()
            lower().compile()
            times[name] = min(times[name], time.process_time() - start)
        ratio = times["in place"] / times["as it is"]
        yield Row(f"{case.name}: to compile, in place / as it is", ratio, 1.15, detail=show(times))


if __name__ == "__main__":  # these need the third-party suite's libraries, so `run.py` omits them
    for suite in (third_party, third_party_compile):
        for row in suite(tuple(sys.argv[1:]) or ("",)):
            print(row.line())
