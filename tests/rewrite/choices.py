"""The random choices of one statement of a program: its indices, numbers, reads and writes."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import stateops as so

MODES = [None, "drop", "clip", "promise_in_bounds"]


class Choices(random.Random):
    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, seen, indices, data):
        super().__init__(seed)
        self.seen, self.indices, self.data = seen, indices, data

    def index(self, n=None):
        at = self.randrange(8)
        i = lax.reshape(lax.slice(self.indices, [at], [at + (n or 1)]), [n] if n else [])
        return i + (self.seen > 0) if self.random() < 0.2 else i

    def numbers(self, shape, dtype):
        size = math.prod(shape)
        at = self.randrange(len(self.data) - size + 1)
        values = lax.reshape(lax.slice(self.data, [at], [at + size]), shape)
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
        form = self.random()
        if form < 0.12:
            return self.our_write(x)
        if form < 0.17:
            view = x.reshape(self.choice([(-1,), (-1, x.shape[-1]), (x.size // 4, 4)]))
            return self.write(view, operations).reshape(x.shape)
        if form < 0.38:
            starts, sizes = self.corner(x)
            return lax.dynamic_update_slice(x, self.numbers(sizes, x.dtype), starts)
        key, operation = self.key(x), self.choice(operations if is_wide(x) else ["set"])
        rows = self.numbers(jax.eval_shape(lambda: x[key]).shape, x.dtype)
        return getattr(x.at[key], operation)(rows, mode=self.choice(MODES))

    def segments(self, rows):
        """Two segments, from or to `rows` rows, that overlap on neither side."""
        first, n = self.index(), lax.clamp(0, self.index(2), 2)
        return (
            n,
            jnp.stack([first, first % rows + rows * (first >= rows - 2) + 2]),
            np.array([0, 2]),
        )

    def our_write(self, x):
        if self.random() < 0.5 and len(x) > 4:
            n, places, own = self.segments(len(x))
            rows = self.numbers((3, *x.shape[1:]), x.dtype)
            return so.sequence_slice(rows, x, n, own, places, mode="drop")
        key, operation = self.key(x), self.choice(["set", "add", "max"] if is_wide(x) else ["set"])
        where = self.flags() if self.random() < 0.3 else None
        return getattr(so.at(x)[key], operation)(self.numbers((), x.dtype), where=where)

    def look_up(self, x):
        form = self.randrange(8)
        if form < 2:
            return lax.dynamic_slice(x, *self.corner(x))
        if form == 2:
            return lax.index_in_dim(x, self.randrange(-1, 1), self.axis(x))
        if form == 3 and self.random() < 0.5:
            return so.at(x)[self.key(x)].get()
        if form == 3 and len(x) > 4:
            n, places, own = self.segments(len(x))
            return so.sequence_slice(x, jnp.zeros_like(x[:3]), n, places, own, mode="drop")
        return x.at[self.key(x)].get(mode=self.choice(["clip", "fill"]))

    def read(self, x, seen, whole=0.25):
        if self.random() >= whole:
            x = self.look_up(x)
        x = x.astype(np.float32)
        x = lax.select(x != x, lax.full_like(x, 5), lax.clamp(np.float32(-9), x, np.float32(9)))
        total = lax.dot(lax.floor(x).ravel(), lax.iota(np.float32, x.size) + 1)
        return lax.rem(seen + total, np.float32(7))


def is_wide(x):
    """Whether sums of small numbers are exact in the dtype of `x`."""
    return x.dtype in (np.float32, np.int32, np.int16)


def tame(x):
    """`x` as small whole numbers, with its NaN."""
    return lax.floor(lax.clamp(np.float32(-4), x, np.float32(4)))
