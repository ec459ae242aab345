"""Seeded random programs of reads, writes, selects and nested control flow, with hostile indices.

A statement maps `(x, seen, inputs)` to the new `x` and `seen`, a scalar that sums up every read.
Numbers stay small and dyadic, so no result depends on how XLA orders a sum.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SHAPES = [(16, 4), (3, 16, 2), (3, 16, 2), (2, 2, 16), (2, 16), (16, 1, 3)]
DTYPES = ["float32"] * 5 + ["int32", "int16", "bfloat16", "float8_e5m2"]
HOSTILE = [-1, -2, -16, -17, 3, 15, 16, 17, 255, 2**31 - 1, -(2**31)]
MODES = [None, "drop", "clip", "promise_in_bounds"]


def arguments(seed, trial=0):
    """A buffer for `program(seed)`, indices, and numbers. Odd trials have NaN and infinity."""
    rng, kind = np.random.default_rng([seed, trial]), random.Random(seed)
    shape, dtype = kind.choice(SHAPES), jnp.dtype(kind.choice(DTYPES))
    x, data = (rng.integers(-4, 5, size).astype(np.float32) for size in (shape, 160))
    if trial % 2:
        for array in (data, x) if jnp.issubdtype(dtype, jnp.floating) else (data,):
            array.flat[rng.integers(0, array.size, 9)] = [np.nan, np.inf, -np.inf] * 3
    indices = np.where(rng.random(12) < 0.35, rng.choice(HOSTILE, 12), rng.integers(0, 3, 12))
    return x.astype(dtype), indices.astype(np.int32), data


def program(seed):
    body = Generator(seed).block(depth=3)
    return lambda x, indices, data: body(x, jnp.float32(0), (indices, data))


def statement(make):
    """Gives each statement choices of its own, the same however often JAX traces it."""

    def build(self, depth):
        seed, parts = self.rng.random(), {}

        def block(key):
            return parts.setdefault(key, Generator((seed, key)).block(depth - 1))

        return lambda x, seen, inputs: make(Choices(seed, seen, *inputs), block, x, seen, inputs)

    return build


class Choices(random.Random):
    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, seen, indices, data):
        super().__init__(seed)
        self.seen, self.indices, self.data = seen, indices, data

    def index(self, n=None):
        at = self.randrange(8)
        i = self.indices[at : at + n] if n else lax.index_in_dim(self.indices, at, keepdims=False)
        return i + (self.seen > 0) if self.random() < 0.2 else i

    def numbers(self, shape, dtype):
        size = math.prod(shape)
        at = self.randrange(len(self.data) - size + 1)
        values = self.data[at : at + size].reshape(shape)
        return (values + self.seen if self.random() < 0.3 else values).astype(dtype)

    def flags(self, shape=()):
        return self.numbers(shape, np.float32) > 0

    def axis(self, x):
        return self.choice([int(np.argmax(x.shape))] * 3 + [self.randrange(x.ndim)])

    def key(self, x):
        forms = [self.index, self.index, lambda: self.index(3), lambda: self.randrange(-1, 1)]
        key = (slice(None),) * self.axis(x) + (self.choice(forms)(),)
        return (*key, self.index()) if len(key) < x.ndim and self.random() < 0.2 else key

    def corner(self, x):
        sizes, axis = list(x.shape), self.axis(x)
        sizes[axis] = min(self.choice([1, 1, 2]), sizes[axis])
        return [self.index() if i == axis else np.int32(0) for i in range(x.ndim)], sizes

    def write(self, x, operations=("set", "set", "set", "add", "min", "max", "subtract")):
        if self.random() < 0.25:
            starts, sizes = self.corner(x)
            return lax.dynamic_update_slice(x, self.numbers(sizes, x.dtype), starts)
        key, operation = self.key(x), self.choice(operations if is_wide(x) else ["set"])
        rows = self.numbers(jax.eval_shape(lambda: x[key]).shape, x.dtype)
        return getattr(x.at[key], operation)(rows, mode=self.choice(MODES))

    def read(self, x, seen):
        form = self.randrange(4)
        if form == 0:
            x = lax.dynamic_slice(x, *self.corner(x))
        elif form < 3:
            x = x.at[self.key(x)].get(mode=self.choice(["clip", "fill"]))
        x = x.astype(np.float32)
        x = lax.select(x != x, lax.full_like(x, 5), lax.clamp(np.float32(-9), x, np.float32(9)))
        total = lax.dot(lax.floor(x).ravel(), lax.iota(np.float32, x.size) + 1)
        return lax.rem(seen + total, np.float32(7))


def is_wide(x):
    """Whether sums of small numbers are exact in the dtype of `x`."""
    return x.dtype in (np.float32, np.int32, np.int16)


@statement
def write(c, block, x, seen, inputs):
    return c.write(x), seen


@statement
def read(c, block, x, seen, inputs):
    return x, c.read(x, seen)


@statement
def read_old(c, block, x, seen, inputs):
    new, later = block(0)(x, seen, inputs)
    c.seen = c.choice([seen, later])
    return new, c.read(x, c.read(new, later) if c.random() < 0.5 else later)


@statement
def select(c, block, x, seen, inputs):
    cases = [x]
    for k in range(c.choice([1, 1, 1, 2])):
        new, seen = block(k)(c.choice(cases), seen, inputs)
        cases.append(new)
    c.shuffle(cases)
    shape = [n if c.random() < 0.3 else 1 for n in x.shape]
    if len(cases) > 2:
        which = c.flags(shape).astype(np.int32) + c.flags(shape)
        return lax.select_n(jnp.broadcast_to(which, x.shape), *cases), seen
    wanted = cases[0] > cases[1] if c.random() < 0.1 else c.flags(shape)
    return jnp.where(wanted, *cases), seen


@statement
def mask(c, block, x, seen, inputs):
    axis, i = c.axis(x), c.index()
    shape = [n if k == axis else 1 for k, n in enumerate(x.shape)]
    positions = c.choice(
        [
            lambda: jnp.arange(x.shape[axis], dtype=np.int8).reshape(shape),
            lambda: lax.broadcasted_iota(np.int32, x.shape, axis),
        ]
    )()
    if x.shape[0] <= 4 and c.random() < 0.4:
        i = c.index(x.shape[0]).reshape(-1, *[1] * (x.ndim - 1))
    rows = c.numbers([n if c.random() < 0.6 else 1 for n in x.shape], x.dtype)
    form = c.randrange(6)
    if form == 0:
        return jnp.where(i != positions, x, rows), seen
    wanted = positions == i
    if form < 3:
        wanted = [jnp.logical_and, jnp.logical_or][form - 1](wanted, c.flags(x.shape[-1:]))
    return jnp.where(wanted, rows, x), seen


@statement
def sparse(c, block, x, seen, inputs):
    if not is_wide(x):
        return c.write(x), seen
    term = c.write(jnp.zeros_like(x), ["add", "add", "set"])
    if c.random() < 0.3:
        term = c.choice([lambda: c.write(term), lambda: term + c.write(jnp.zeros_like(x))])()
    scale = c.choice([None, 2, -1, c.numbers((), x.dtype), c.numbers((), x.dtype)])
    term = term if scale is None else scale * term
    if x.dtype == np.float32 and c.random() < 0.2:
        term = term / c.choice([2, c.flags().astype(x.dtype)])
    return c.choice(
        [lambda: x + term, lambda: term + x, lambda: x - term, lambda: term - x]
    )(), seen


@statement
def cast(c, block, x, seen, inputs):
    wide = c.write(x.astype(np.float32), ["set", "set", "set", "max"])
    return wide.astype(x.dtype), seen


@statement
def gradient(c, block, x, seen, inputs):
    if x.dtype != np.float32:
        return c.write(x), seen

    def step(x, i):
        return x.at[i].set(2 * x[i - 1] + x[i // 2]), None

    fill = lambda x, indices=c.index(2): lax.scan(step, x, indices)[0]  # noqa: E731, B008
    return jax.vjp(fill, x)[1](x)[0], seen


@statement
def branch(c, block, x, seen, inputs):
    branches = [lambda: (x, seen), lambda: block(0)(x, seen, inputs)]
    branches += [lambda: block(1)(x, seen, inputs)] * (c.random() < 0.3)
    c.shuffle(branches)
    return lax.switch(c.index(), branches)


@statement
def loop(c, block, x, seen, inputs):
    def body(k, carry):
        return block(0)(*carry, (inputs[0] + k.astype(np.int32), inputs[1]))

    return lax.fori_loop(0, c.choice([2, c.index() % 3]), body, (x, seen))


@statement
def call(c, block, x, seen, inputs):
    def custom_jvp(fun):
        fun = jax.custom_jvp(fun)
        fun.defjvp(lambda primals, tangents: (fun(*primals), tangents[:2]))
        return fun

    def custom_vjp(fun):
        fun = jax.custom_vjp(fun)
        fun.defvjp(lambda *args: (fun(*args), None), lambda _, g: (*g, None))
        return fun

    return c.choice([jax.jit, jax.checkpoint, custom_jvp, custom_vjp])(block(0))(x, seen, inputs)


@statement
def layers(c, block, x, seen, inputs):
    if x.ndim < 2 or len(x) > 3:
        return block(0)(x, seen, inputs)
    form = c.randrange(5)
    if form == 0:

        def body(seen, layer):
            return block(0)(layer, seen, inputs)[::-1]

        return lax.scan(body, seen, x, reverse=c.random() < 0.5, unroll=c.choice([1, 2]))[::-1]
    if form == 1:
        parts = list(x) if c.random() < 0.5 else [x[k] for k in range(len(x))]
        for k in c.sample(range(len(x)), 2):
            parts[k], seen = block(k)(parts[k], seen, inputs)
        return jnp.stack(parts if c.random() < 0.9 else parts[::-1]), seen
    if form == 2:
        k = c.choice([c.index(), c.index(), 1])
        layer, seen = block(0)(x[k], seen, inputs)
        return x.at[k if c.random() < 0.9 else c.index()].set(layer, mode=c.choice(MODES)), seen
    indices = jnp.stack([jnp.roll(inputs[0], k) for k in range(len(x))])
    inner = Generator(c.random())
    body = c.choice([branch, loop, select])(inner, 1)
    x, seens = jax.vmap(lambda x, i: body(x, seen, (i, inputs[1])))(x, indices)
    return x, lax.rem(seens.sum(), np.float32(7))


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(str(seed))

    def block(self, depth):
        kinds = [write] * 8 + [read, read, mask, mask, sparse, sparse, cast]
        if depth > 0:
            kinds += [read_old, select, select, layers, layers, layers] * 3 + [
                branch,
                loop,
                call,
            ] * 2
            kinds += [gradient]
        count = self.rng.choice([1, 1, 2])
        statements = [self.rng.choice(kinds[6 * (depth > 2) :])(self, depth) for _ in range(count)]

        def run(x, seen, inputs):
            for step in statements:
                x, seen = step(x, seen, inputs)
            return x, seen

        return run
