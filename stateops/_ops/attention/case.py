"""One call of attention, and the interface of a back end."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir

from stateops._core.types import Result
from stateops._dispatch.registry import Implementation
from stateops._dispatch.target import Target

GATHERS_SHARDS = "it would gather a cache that is sharded outside shard_map"
ROWS_IN_A_CIRCLE = "it doesn't read a cache that was created with a window"


class Operands(NamedTuple):
    """The arrays of a call, or their types, in the order that the native kernel takes them.

    Each `vmap` gives all of them a leading axis, which has size 1 for those that it doesn't map.
    """

    q: Any  # `[slots, T, q_heads, head_dim]`, or packed as `[tokens, q_heads, head_dim]`
    # Dense, `[slots, heads, layers * capacity, head_dim]`. Paged, `[layers * pages, page_size,
    # 2 * heads, width]`, with the keys at the even heads and the values at the odd ones.
    k: Any
    v: Any  # like dense keys, and `None` for pages
    k_scales: Any  # for quantised rows: float32, like `k` with a last axis of 1
    v_scales: Any
    table: Any  # for pages: `[slots, layers, pages of a slot]`
    lengths: Any  # `[slots, layers]`; later rows hold anything, NaN included
    dropped: Any  # the same
    n: Any  # `[slots]`, the real queries
    layer: Any  # a scalar, or `None` for layer 0
    scale: Any
    window: Any  # a scalar, or `None`
    sinks: Any  # `[q_heads]`, or `None`
    bias: Any  # broadcasts to `[slots, q_heads, T or tokens, capacity]`; -inf hides a row
    # For a cache with a window, like `lengths`: the first position that is held. Position `p` then
    # has row and column `p % capacity`, or the page at entry `p // page_size`, round the table.
    forgotten: Any = None

    @property
    def batch_axes(self) -> int:
        return len(self.n.shape) - 1

    @property
    def packed(self) -> bool:
        return len(self.q.shape) - self.batch_axes == 3

    @property
    def heads(self) -> int:
        return self.k.shape[-3] if self.table is None else self.k.shape[-2] // 2

    @property
    def held_layer(self) -> Array | np.int32:
        """The nearest layer that exists. Like `pages`, it is for operands without batch axes."""
        last = self.lengths.shape[1] - 1
        return np.int32(0) if self.layer is None else jnp.clip(self.layer, 0, last)

    @property
    def pages(self) -> Array:
        """The index in `k` of each page of each slot. Pages that a slot lacks are in bounds."""
        count = len(self.k) // self.table.shape[1]
        return self.held_layer * count + jnp.clip(self.table[:, self.held_layer], 0, count - 1)

    @property
    def sum_dtype(self) -> type[np.floating]:
        return np.float64 if np.float64 in (self.q.dtype, self.k.dtype) else np.float32

    def whole_batch(self, operand: Array | ShapedArray) -> tuple[int, ...]:
        """The shape that `operand` would have if no element of the batch shared it."""
        return *self.q.shape[: self.batch_axes], *operand.shape[self.batch_axes :]


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a call."""

    capacity: int
    value_dim: int
    causal: bool
    window: int | None  # `Operands.window` again, if it is a Python int
    soft_cap: float | None
    implementation: str | None


@dataclasses.dataclass(frozen=True)
class Case:
    """What the choice of a back end depends on."""

    target: Target
    types: Operands
    options: Options
    wanted: tuple[str, ...] = ()  # in a backward pass, the operands that get a gradient


class Saved(NamedTuple):
    """What the forward pass keeps for the backward one, in the dtype of the sums."""

    out: Array
    # Like `out`, with a last axis of 2: a weight is `exp(score - first) * second`. The second is 0
    # for a query that sees no row. One logarithm would lose the total beside a large bias.
    statistics: Array


class Backend(Implementation[Case], abc.ABC):
    """One implementation of attention."""

    @abc.abstractmethod
    def attend(self, case: Case, x: Operands) -> Array:
        """The result, like `x.q` with a last axis of `value_dim`."""

    def lowering_context(self, ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
        """The context in which `attend` is lowered, given that of the call."""
        return ctx


class TrainingBackend(Backend):
    """An implementation with a backward pass."""

    @abc.abstractmethod
    def save(self, case: Case, x: Operands) -> Saved:
        """The forward pass."""

    @abc.abstractmethod
    def gradients(
        self, case: Case, x: Operands, statistics: Array, cotangent: Array
    ) -> Mapping[str, Array]:
        """Those of the wanted rows and bias, and as `"q"` that of the scaled queries.

        `statistics` has a third number for each query, `cotangent . out`. Every gradient has all
        the batch axes of `x.q`, and the dtype of the sums.
        """


class KernelBackend(Backend):
    """A kernel for one accelerator. On a CPU, an interpreter or a stand-in may take its place."""

    platform: str
    on_a_cpu = "in the interpreter"  # how it runs there, for `python -m stateops`

    def obstacle(self, case: Case) -> str | None:
        if case.target.platform not in ("cpu", self.platform):
            return f"it doesn't run on {case.target.platform}"
        if case.target.partitioned:
            return GATHERS_SHARDS
        if case.types.batch_axes:
            return "it doesn't run under vmap"
        return None if case.types.sum_dtype == np.float32 else "it doesn't sum in float64"


def over_batch(fun: Callable[..., Result], x: Operands, *others: object) -> Result:
    """`fun(x, *others)` for each element of the batch."""
    if not x.batch_axes:
        return fun(x, *others)
    axes = jax.tree.map(lambda a: 0 if len(a) == len(x.q) else None, (x, *others))
    shared = jax.tree.map(lambda a: a if len(a) == len(x.q) else a[0], (x, *others))
    return jax.vmap(functools.partial(over_batch, fun), axes)(*shared)
