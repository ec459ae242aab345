"""Seeded random programs of reads, writes, selects and nested control flow, with hostile indices.

A statement maps `(x, seen, inputs)` to the new `x` and `seen`, a scalar that sums up every read.
Numbers stay small and dyadic, so no result depends on how XLA orders a sum.
"""

import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
from choices import MODES, Choices, is_wide, tame
from jax import lax

SHAPES = [(16, 4), (3, 16, 2), (3, 16, 2), (2, 2, 16), (2, 16), (16, 1, 3), (2, 16, 2, 2)]
DTYPES = ["float32"] * 5 + ["int32", "int16", "bfloat16", "float16", "float8_e5m2"]
HOSTILE = [-1, -2, -16, -17, 3, 15, 16, 17, 255, 2**31 - 1, -(2**31)]


def arguments(seed, trial=0):
    """A buffer for `program(seed)`, indices, and numbers. Odd trials have NaN and infinity."""
    rng, kind = np.random.default_rng([seed, trial]), random.Random(seed)
    shape, dtype = kind.choice(SHAPES), jnp.dtype(kind.choice(DTYPES))
    if seed % 4 == 0:
        shape = 2, 2, 2, 16
    elif seed % 4 == 1:
        dtype = np.float32
    x, data = (rng.integers(-4, 5, size).astype(np.float32) for size in (shape, 200))
    if trial % 2:
        for array in (data, x) if jnp.issubdtype(dtype, jnp.floating) else (data,):
            array.flat[rng.integers(0, array.size, 9)] = [np.nan, np.inf, -np.inf] * 3
    indices = np.where(rng.random(12) < 0.35, rng.choice(HOSTILE, 12), rng.integers(0, 3, 12))
    return x.astype(dtype), indices.astype(np.int32), data


def program(seed):
    """Seeds take turns: a pair of nested forms, one of the longer statements, and any two."""
    generator = Generator(seed)
    if seed % 4 == 0:
        body = nesting(seed)
    elif seed % 4 == 1:
        body = generator.rng.choice(LONG)(generator, depth=1)
    else:
        body = generator.block(depth=3)
    return lambda x, indices, data: body(x, jnp.float32(0), (indices, data))


class Blocks:
    """The blocks inside one statement, by number."""

    def __init__(self, seed, kinds, depth):
        self.seed, self.kinds, self.depth = seed, kinds, depth

    def __call__(self, number):
        return Generator((self.seed, number), *self.kinds).block(self.depth - 1)


def statement(make):
    """Gives each statement choices of its own, the same however often JAX traces it."""

    def build(generator, depth):
        seed = generator.rng.random()
        block = Blocks(seed, generator.kinds, depth)
        return lambda x, seen, inputs: make(Choices(seed, seen, *inputs), block, x, seen, inputs)

    build.with_block = make
    return build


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
    chosen = jnp.where(wanted, *cases)
    if c.random() < 0.2:
        chosen = jnp.where(c.flags(c.choice([shape, ()])), *c.sample([chosen, c.choice(cases)], 2))
    return chosen, seen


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
    if x.dtype == jnp.bfloat16:
        # Each term is lost in a large number, unless those for one row are summed first.
        large = x.dtype.type(2 ** (jnp.finfo(x.dtype).nmant + 1))
        x = x.at[c.indices[0]].set(large)
        term = jnp.zeros_like(x).at[c.indices[:1].repeat(2)].add(1)
        return c.write(x + term), seen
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
def optimiser(c, block, x, seen, inputs):
    if x.dtype != np.float32:
        return c.write(x), seen

    def gradient():
        return c.write(jnp.zeros_like(x), ["add"])

    def accumulated():
        def add(total, i):
            return total.at[i].add(c.numbers(x.shape[1:], x.dtype)), None

        return lax.scan(add, jnp.zeros_like(x), c.index(2), reverse=c.random() < 0.5)[0]

    def recomputed():
        key = c.key(x)
        return jax.grad(jax.checkpoint(lambda x: (x[key] ** 2).sum()))(tame(x))

    g, rows = c.choice([gradient] * 3 + [accumulated, recomputed])(), tuple(range(1, x.ndim))
    changes = [
        lambda g: jnp.clip(g, c.choice([-2, 1]), 2),
        lambda g: tame(g) ** 2,
        lambda g: g * c.numbers((), x.dtype),
        lambda g: g * c.numbers(x.shape[c.randrange(x.ndim) :], x.dtype),
        lambda g: g / jnp.abs(c.numbers((), x.dtype) > 0).astype(x.dtype),
        lambda g: g * tame(x),
        lambda g: g + c.choice([gradient, lambda: 1])(),
        lambda g: jnp.where(g != 0, tame(x), 0),
        lambda g: jnp.where((g != 0).any(rows, keepdims=True), g + 1, 0),
        lambda g: jnp.where(jnp.isnan(g), 0, g),
        lambda g: g * tame(c.choice([jnp.sum, jnp.max, jnp.min])(g, rows, keepdims=True)),
        lambda g: g * tame(c.choice([jnp.sum, jnp.max, jnp.min])(c.choice([g, g + 1]))),
        lambda g: g * tame(jnp.vdot(g, g) / 4),
        lambda g: jnp.where(c.flags(), g, g * c.numbers((), x.dtype)),
        lambda g: lax.cond(c.flags() & jnp.isfinite(g).all(), lambda: 2 * g, lambda: 0 * x**0),
        lambda g: lax.cond(c.flags(), lambda: g * seen, lambda: jnp.zeros_like(g)),
    ]
    for change in c.sample(changes, c.choice([1, 2, 2, 3])):
        g = change(g)
    if c.random() < 0.2:
        seen = c.read(g, seen, whole=0.1)
    return c.choice([lambda: x - g, lambda: x + g, lambda: jnp.where(g != 0, g, x)])(), seen


@statement
def gradient(c, block, x, seen, inputs):
    if x.dtype != np.float32:
        return c.write(x), seen
    seed, wrap = c.random(), c.choice([jax.checkpoint, jax.jit, *[lambda f: f] * 3])

    def step(x, k):
        c = Choices(seed, seen, inputs[0] + k, tame(jnp.nan_to_num(inputs[1])))
        total = 0

        def write(x):
            new = c.write(x, ["set", "set", "add"])
            places = lax.broadcasted_iota(np.int32, x.shape, c.axis(x))
            return c.choice(
                [
                    *[lambda: new] * 3,
                    lambda: jnp.where(c.flags(), new, x),
                    lambda: jnp.where(c.flags(x.shape[:1] + (1,) * (x.ndim - 1)), x, new),
                    lambda: jnp.where(places == c.index(), x[..., :1], x),
                    lambda: lax.cond(c.flags(), lambda x: c.write(x, ["add"]), lambda x: x, x),
                    lambda: x.at[c.index()].multiply(x[0], unique_indices=True),
                    lambda: x.at[c.index()].set(2 * x[c.index()]),
                    lambda: lax.scan(lambda x, i: (x.at[i].add(1), None), x, c.index(2))[0],
                ]
            )()

        def read(x):
            view = c.choice([lambda: x, lambda: x, lambda: x.T, lambda: c.look_up(x)])()
            if c.random() < 0.2:
                view = x.reshape(-1, 16) @ tame(x.ravel()[:16])
            return (view * view).sum() if c.random() < 0.7 else view.sum()

        for _ in range(c.choice([1, 1, 2])):
            total += read(x) if c.random() < 0.6 else 0
            x = write(x)
        return x, total + read(x)

    def loss(x):
        steps = jnp.arange(c.choice([2, 6, 6]))
        x, totals = lax.scan(wrap(step), x, steps, reverse=c.random() < 0.3)
        return totals.sum() + (x * x).sum()

    return tame(jax.grad(loss)(tame(jnp.nan_to_num(x)) % 2) / 8), seen


def shifted(c, x):
    axis, k = int(np.argmax(x.shape)), c.choice([1, 1, 2])
    n, before = x.shape[axis], (slice(None),) * axis
    rows = c.numbers((*x.shape[:axis], k, *x.shape[axis + 1 :]), x.dtype)
    head, tail = (*before, slice(None, -k)), (*before, slice(k, None))
    return c.choice(
        [
            lambda: jnp.roll(x, c.choice([k, -k]), axis),
            lambda: jnp.roll(x, c.index(), axis),
            lambda: jnp.roll(x, x.shape[-1]),
            lambda: jnp.roll(x, c.index(), c.axis(x)),
            lambda: jnp.concatenate([x[tail], rows], axis),
            lambda: jnp.concatenate([rows, x[head]], axis),
            lambda: jnp.concatenate([x, rows], axis)[tail],
            lambda: lax.slice_in_dim(jnp.concatenate([rows, x, rows], axis), 1, n + 1, axis=axis),
            lambda: x.at[tail].set(x[head]),
            lambda: x.at[head].set(x[tail]),
        ]
    )()


@statement
def shift(c, block, x, seen, inputs):
    return shifted(c, x), seen


@statement
def reset(c, block, x, seen, inputs):
    done = c.flags([n if axis == 0 or c.random() < 0.1 else 1 for axis, n in enumerate(x.shape)])
    fresh = c.numbers([n if c.random() < 0.4 else 1 for n in x.shape], x.dtype)
    fresh = jnp.broadcast_to(fresh, x.shape)
    fresh = c.write(fresh) if c.random() < 0.3 else fresh
    return c.choice(
        [
            lambda: jnp.where(done, fresh, x),
            lambda: jnp.where(done, x, fresh),
            lambda: lax.cond(c.flags(), lambda: fresh, lambda: x),
        ]
    )(), seen


@statement
def product(c, block, x, seen, inputs):
    """Reads all of `x`, or of a layer, as attention reads a cache."""
    if not is_wide(x):
        return x, c.read(x, seen)
    view = c.choice([x, x, x, x[c.randrange(len(x))] if x.ndim > 2 else x, x.T])
    other_shape = view.shape if view.size % 4 else (-1, 2, 2)
    view = view.astype(np.float32).reshape(c.choice([view.shape, view.shape, other_shape]))
    batch = c.sample(range(view.ndim), c.randrange(view.ndim))
    summed = [k for k in range(view.ndim) if k not in batch][:: c.choice([1, -1])][
        : c.choice([1, 2])
    ]
    if batch and c.random() < 0.3 and view.size <= 96:
        view = jnp.repeat(view, 2, batch[0])
    other = tame(c.numbers([view.shape[k] for k in (*batch, *summed)], np.float32))
    own = range(len(batch), other.ndim), range(len(batch))
    if c.random() < 0.5:
        result = lax.dot_general(view, other, ((summed, own[0]), (batch, own[1])))
    else:
        result = lax.dot_general(other, view, ((own[0], summed), (own[1], batch)))
    return x, c.read(result.ravel(), seen, whole=1)


def repeated(c, statements, x, seen, inputs):
    def body(k, carry):
        for step in statements:
            carry = step(*carry, (inputs[0] + k.astype(np.int32), inputs[1]))
        return carry

    return lax.fori_loop(0, c.choice([3, c.index() % 4]), body, (x, seen))


@statement
def queue(c, block, x, seen, inputs):
    inner = Generator(
        c.random(), [shift, shift, write, read, reset], [select, branch, loop, layers]
    )
    steps = [shift(inner, 0), inner.block(c.randrange(3))]
    return repeated(c, c.sample(steps, 2), x, seen, inputs)


@statement
def decode(c, block, x, seen, inputs):
    inner = Generator(c.random(), [write, write, product, read], [select, branch, layers, layers])
    steps = [product(inner, 0), inner.block(c.randrange(2))]
    return repeated(c, c.sample(steps, 2), x, seen, inputs)


@statement
def stack(c, block, x, seen, inputs):
    """Writes and multiplies each layer of `x` in a loop."""
    if x.ndim < 3 or len(x) > 3 or not is_wide(x):
        return block(0)(x, seen, inputs)
    inner = Generator(c.random())
    steps = [(write(inner, 0), product(inner, 0)) for _ in x]

    def each_layer(x, seen, inputs):
        parts = list(x)
        for k, (written, read) in enumerate(steps):
            parts[k], seen = read(*written(parts[k], seen, inputs), inputs)
        return jnp.stack(parts), seen

    return repeated(c, [each_layer], x, seen, inputs)


@statement
def reread(c, block, x, seen, inputs):
    """Looks up something that is made from `x` and then dropped."""
    other = c.write(x) if c.random() < 0.6 else x.astype(np.float32) * c.numbers((), np.float32)
    return c.write(x), c.read(other, seen, whole=0)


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

    count = c.choice([2, c.index() % 3])
    if c.random() < 0.25:
        return two_carries(c, body, count, x, seen)
    return lax.fori_loop(0, count, body, (x, seen))


def two_carries(c, body, count, x, seen):
    """A loop that keeps `x` twice. The two are equal, unless they start or are chosen apart."""
    first = c.write(x) if c.random() < 0.2 else x
    bounds = c.index(), c.index()
    if c.random() < 0.7:
        bounds = bounds[0], bounds[0]

    def both(k, carry):
        accepted, tried, seen = carry
        new, seen = body(k, (tried, seen))
        return jnp.where(k < bounds[0], accepted, new), jnp.where(k < bounds[1], tried, new), seen

    accepted, tried, seen = lax.fori_loop(0, count, both, (first, x, seen))
    return accepted, c.read(tried, seen)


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
    inner = Generator(c.random(), *block.kinds)
    return batched(c.choice([branch, loop, loop, select])(inner, block.depth), x, seen, inputs)


def batched(body, x, seen, inputs):
    """`body` for each layer, under `vmap`."""
    indices = jnp.stack([jnp.roll(inputs[0], k) for k in range(len(x))])
    x, seens = jax.vmap(lambda x, i: body(x, seen, (i, inputs[1])), axis_name="lanes")(x, indices)
    return x, lax.rem(seens.sum(), np.float32(7))


@statement
def mix(c, block, x, seen, inputs):
    """Under `vmap`, lets each element of the batch see what the others hold."""
    seen = c.read(x, seen)
    try:
        return x, lax.rem(lax.psum(seen, "lanes"), np.float32(7))
    except NameError:
        return x, seen


SIMPLE = [write] * 10 + [read, read, mask, mask, sparse, sparse, optimiser, optimiser]
SIMPLE += [cast, shift, reset, product, reread, mix]
NESTED = [read_old, select, select, layers, layers, layers] * 3 + [branch, loop, call] * 2
NESTED += [gradient, gradient, queue, queue, decode, decode, stack]
LONG = [gradient, optimiser] * 4 + [queue, queue, decode, decode, stack, reread, reset]


class Generator:
    def __init__(self, seed, simple=SIMPLE, nested=NESTED):
        self.rng, self.kinds = random.Random(str(seed)), (simple, nested)

    def block(self, depth):
        simple, nested = self.kinds
        kinds = simple[8 * (depth > 2) :] + (nested if depth > 0 else [])
        count = self.rng.choice([1, 1, 2])
        statements = [self.rng.choice(kinds)(self, depth) for _ in range(count)]

        def run(x, seen, inputs):
            for step in statements:
                x, seen = step(x, seen, inputs)
            return x, seen

        return run


def _while(c, block, x, seen, inputs):
    """A loop whose test reads the buffer."""
    seed = c.random()

    def going(carry):
        k, x, seen = carry
        return (k < inputs[0][1] % 4) & (Choices(seed, seen, *inputs).read(x, seen) < 5)

    def body(carry):
        k, x, seen = carry
        return k + 1, *block(0)(x, seen, (inputs[0] + k, inputs[1]))

    return lax.while_loop(going, body, (np.int32(0), x, seen))[1:]


def _scan(c, block, x, seen, inputs):
    def body(carry, k):
        return block(0)(*carry, (inputs[0] + k, inputs[1])), None

    return lax.scan(body, (x, seen), jnp.arange(2))[0]


def _scan_of_layers(c, block, x, seen, inputs):
    return lax.scan(lambda seen, x: block(0)(x, seen, inputs)[::-1], seen, x)[::-1]


def _stacked_layers(c, block, x, seen, inputs):
    parts = list(x)
    for k, part in enumerate(parts):
        parts[k], seen = block(k)(part, seen, inputs)
    return jnp.stack(parts), seen


def _layer_put_back(c, block, x, seen, inputs):
    k = c.index()
    layer, seen = block(0)(x[k], seen, inputs)
    return x.at[k].set(layer, mode=c.choice(MODES)), seen


def _where(c, block, x, seen, inputs):
    new, later = block(0)(x, seen, inputs)
    return jnp.where(c.flags() ^ (inputs[0][0] > 0), new, x), c.choice([seen, seen, later])


FORMS = [_while, _scan, _scan_of_layers, _stacked_layers, _layer_put_back, _where]
FORMS += [branch.with_block, call.with_block]
# Each pair either way, with `vmap` nowhere, around both or between the two.
PAIRS = list(itertools.product(FORMS, FORMS, ["nowhere", "around", "between"]))


def nesting(seed):
    outer, inner, where = PAIRS[seed // 4 % len(PAIRS)]

    def around(form, body, place):
        def run(x, seen, inputs):
            return form(Choices(f"{seed}{place}", seen, *inputs), lambda _: body, x, seen, inputs)

        return functools.partial(batched, run) if place == where else run

    innermost = Generator(seed, [write] * 6 + [mask, read, mix, shift]).block(depth=0)
    return around(outer, around(inner, innermost, "between"), "around")
