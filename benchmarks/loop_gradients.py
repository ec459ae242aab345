"""The gradient of a loop that writes a buffer, beside checkpointing and PyTorch."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from timing import Row, race, show

import stateops as so

STEPS, ROWS, WIDTH = 512, 2048, 128
BUFFER_BYTES = ROWS * WIDTH * 4
Body = Callable[[Array, tuple[Array, Array]], tuple[Array, Array]]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / WIDTH**0.5


def _recall(memory: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
    """Attends to all the memory, and writes one row."""
    i, query = item
    row = jnp.tanh(jax.nn.softmax(memory @ query) @ memory + query)
    return memory.at[i % len(memory)].set(row), row


def _loss(body: Body, memory: Array, inputs: Array, chunk: int | None = None) -> Array:
    """With `chunk`, only every so many versions are saved, and the rest computed again."""
    items = jnp.arange(len(inputs)), inputs
    if chunk:
        items = jax.tree.map(lambda x: x.reshape(-1, chunk, *x.shape[1:]), items)
        body = jax.checkpoint(functools.partial(lax.scan, body))
    return jnp.sum(lax.scan(body, memory, items)[1] ** 2)


def _compiled(fun: Callable[..., object], *args: object) -> jax.stages.Compiled:
    return jax.jit(fun).lower(*args).compile()


def _buffers(compiled: jax.stages.Compiled) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / BUFFER_BYTES


def _in_pytorch(memory: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import torch

    first, queries = (torch.tensor(x, requires_grad=True) for x in (memory, inputs))
    rows, state = [], first
    for i, query in enumerate(queries.unbind()):
        rows.append(torch.tanh(torch.softmax(state @ query, 0) @ state + query))
        state = state.clone()  # the backward pass needs the old version
        state[i % len(state)] = rows[-1]
    return tuple(
        x.numpy() for x in torch.autograd.grad(torch.stack(rows).square().sum(), (first, queries))
    )


def memory() -> Iterator[Row]:
    gradient = jax.grad(functools.partial(_loss, _recall), (0, 1))
    sizes = {}
    for name, fun, steps in (
        ("as it is", gradient, STEPS),
        ("ours", so.in_place(gradient), STEPS),
        ("longer", so.in_place(gradient), 10 * STEPS),
    ):
        sizes[name] = _buffers(_compiled(fun, _normal(ROWS, WIDTH), _normal(steps, WIDTH)))
    detail = f"as it is {sizes['as it is']:.0f}"
    yield Row(
        "512 steps that read a whole buffer: temporaries, in buffers",
        sizes["ours"],
        8,
        detail=detail,
    )
    each = (sizes["longer"] - sizes["ours"]) * BUFFER_BYTES / (9 * STEPS)
    # A step saves a few rows beside the one in the log.
    yield Row("the same for each further step, in rows", each / (4 * WIDTH), 8)


def speed() -> Iterator[Row]:
    """Needs PyTorch."""
    args = _normal(ROWS, WIDTH), _normal(STEPS, WIDTH)
    gradients = {
        "as it is": jax.grad(functools.partial(_loss, _recall), (0, 1)),
        "checkpoint": jax.grad(functools.partial(_loss, jax.checkpoint(_recall)), (0, 1)),
        **{
            f"chunks of {n}": jax.grad(functools.partial(_loss, _recall, chunk=n), (0, 1))
            for n in (4, 16, 32)
        },
    }
    gradients["ours"] = so.in_place(gradients["as it is"])
    programs = {name: _compiled(fun, *args) for name, fun in gradients.items()}
    runs = {name: lambda f=f: jax.block_until_ready(f(*args)) for name, f in programs.items()}
    runs["PyTorch"] = functools.partial(_in_pytorch, *args)
    for run in runs.values():
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4), run(), runs["ours"]()
        )
    times = race(runs, rounds=6)
    ours = times["ours"]
    best = min(seconds for name, seconds in times.items() if name.startswith("ch"))
    yield Row("its time: as it is / ours", times["as it is"] / ours, at_least=2, detail=show(times))
    yield Row("its time: the best checkpointing / ours", best / ours, at_least=1)
    yield Row("its time: PyTorch / ours", times["PyTorch"] / ours, at_least=1)


def _touching(read: Callable[..., Array], write: Callable[..., Array]) -> Body:
    def body(buffer: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        i, x = item
        row = jnp.tanh(read(buffer, i) + x)
        return write(buffer, i, row), row

    return body


COLUMNS = np.arange(WIDTH)
FEW_ROWS = {
    "a write under where": _touching(
        lambda x, i: x[i // 2], lambda x, i, row: jnp.where(row[0] > 0, x.at[i].set(row), x)
    ),
    ".at[].max": _touching(lambda x, i: x[i // 2], lambda x, i, row: x.at[i].max(row)),
    "at with two indices": _touching(
        lambda x, i: so.at(x)[abs(i - COLUMNS), COLUMNS].get(),
        lambda x, i, row: so.at(x)[i].set(row),
    ),
}


def _delay_line(buffer: Array, inputs: Array) -> Array:
    def body(ring: so.RingBuffer, x: Array) -> tuple[so.RingBuffer, Array]:
        row = jnp.tanh(ring.latest(3)[0] + x)
        return ring.push(row[None]), row

    return jnp.sum(lax.scan(body, so.RingBuffer.create(len(buffer), buffer[0]), inputs)[1] ** 2)


def growth() -> Iterator[Row]:
    """The time of the loop is that of all the steps, less that of a gradient of only a few."""
    losses = {name: functools.partial(_loss, body) for name, body in FEW_ROWS.items()}
    for name, loss in (losses | {"a ring as a delay line": _delay_line}).items():
        gradient, runs = jax.grad(loss, 1), {}
        for scale in (1, 10):
            for steps in (8, ROWS):
                args = jnp.asarray(_normal(scale * ROWS, WIDTH)), jnp.asarray(_normal(steps, WIDTH))
                program = _compiled(so.in_place(gradient), *args)
                runs[f"{scale} x, {steps} steps"] = lambda f=program, args=args: f(
                    *args
                ).block_until_ready()
                if steps == 8:
                    np.testing.assert_allclose(program(*args), jax.jit(gradient)(*args), atol=1e-5)
        times = race(runs, rounds=10)
        small, large = (times[f"{n} x, {ROWS} steps"] - times[f"{n} x, 8 steps"] for n in (1, 10))
        yield Row(
            f"grad with {name}: at 10 times the buffer", large / small, 1.5, detail=show(times)
        )
