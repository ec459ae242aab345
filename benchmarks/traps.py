"""Steps that seem to update a buffer in place and don't, and their fixed twins."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import stateops as so

State = dict[str, Array]
Result = tuple[State, Any]
Step = Callable[[State, Array, Array], Result]

WIDTH, GROUPS, SHARDS = 128, 4, 4


@dataclasses.dataclass(frozen=True)
class Trap:
    """Two steps `(state, i, row)`. The first mistreats the leaves `blamed`, and no others."""

    faulty: Step
    fixed: Step
    verdict: str
    blamed: tuple[str, ...] = ("buffer",)
    dtype: Any = jnp.float32
    stacked: bool = False  # whether the buffer has a leading axis of layers or batch elements
    spec: tuple[str | None, ...] | None = None  # the buffer's, if there are several devices
    cpu_only: bool = False  # whether XLA compiles it well for accelerators

    def inputs(self, rows: int, devices: Any = None) -> tuple[Any, Any, Any]:
        """The types of the arguments, for a buffer of `rows` rows."""
        shape = (GROUPS, rows // GROUPS, WIDTH) if self.stacked else (rows, WIDTH)
        devices = (devices or jax.devices())[: 1 if self.spec is None else SHARDS]
        mesh = Mesh(np.array(devices), "x")
        place = NamedSharding(mesh, PartitionSpec(*self.spec or ()))
        buffer = jax.ShapeDtypeStruct(shape, self.dtype, sharding=place)
        whole = functools.partial(
            jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, PartitionSpec())
        )
        row = whole((WIDTH,), jnp.float32)
        return {"buffer": buffer, "other": buffer, "row": row}, whole((), jnp.int32), row


def on_buffer(update: Callable[[Array, Array, Array], Array]) -> Step:
    """The step that applies `update` to the buffer and leaves the rest alone."""

    @functools.wraps(update)
    def step(state: State, i: Array, row: Array) -> Result:
        return state | {"buffer": update(state["buffer"], i, row)}, None

    return step


def put(buffer: Array, i: Array, row: Array) -> Array:
    return buffer.at[..., i, :].set(row.astype(buffer.dtype))


write = on_buffer(put)


def widen(buffer: Array, i: Array, row: Array) -> Array:
    return buffer.astype(row.dtype).at[i].set(row)


def put_as_float32(buffer: Array, i: Array, row: Array) -> Array:
    return widen(buffer, i, row).astype(buffer.dtype)


def put_by_operator(buffer: Array, i: Array, row: Array) -> Array:
    return so.sequence_slice(row[None].astype(buffer.dtype), buffer, 1, 0, i)


def evict(state: State, i: Array, row: Array) -> Result:
    return state | {"buffer": put(state["buffer"], i, row)}, state["buffer"][i]


def evict_ahead(state: State, i: Array, row: Array) -> Result:
    buffer = put(state["buffer"], i, row)
    return state | {"buffer": buffer, "row": buffer[i + 1]}, state["row"]


def read_old(state: State, i: Array, row: Array) -> Result:
    buffer = put(state["buffer"], i, row)
    return state | {"buffer": buffer}, buffer[i // 2] - state["buffer"][i // 3]


def read_new(state: State, i: Array, row: Array) -> Result:
    buffer = put(state["buffer"], i, row)
    return state | {"buffer": buffer}, buffer[i // 2] - buffer[i // 3]


def return_old(state: State, i: Array, row: Array) -> Result:
    return write(state, i, row)[0], state["buffer"]


def return_new(state: State, i: Array, row: Array) -> Result:
    state, _ = write(state, i, row)
    return state, state["buffer"]


def swap(state: State, i: Array, row: Array) -> Result:
    return state | {"buffer": state["other"], "other": put(state["buffer"], i, row)}, None


def grow(state: State, i: Array, row: Array) -> Result:
    other = put(state["other"], i, row)
    return state | {"other": other, "by_row": jnp.broadcast_to(row, other.shape)}, None


def scan_over_layers(cache: Array, i: Array, row: Array) -> Array:
    return lax.scan(lambda x, layer: (jnp.tanh(x), put(layer, i, x)), row, cache)[1]


def carry_through_layers(cache: Array, i: Array, row: Array) -> Array:
    def layer(carry: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        x, cache = carry
        return (jnp.tanh(x), cache.at[number, i].set(x)), None

    return lax.scan(layer, (row, cache), jnp.arange(len(cache)))[0][1]


def restack(cache: Array, i: Array, row: Array) -> Array:
    return jnp.stack([put(layer, i, row * k) for k, layer in enumerate(cache)])


def put_layers_back(cache: Array, i: Array, row: Array) -> Array:
    def layer(k: Array, cache: Array) -> Array:
        return cache.at[k].set(put(cache[k], i, row * k))

    return lax.fori_loop(0, len(cache), layer, cache)


def index_layers(cache: Array, i: Array, row: Array) -> Array:
    for k in range(len(cache)):
        cache = cache.at[k, i].set(row * k)
    return cache


def put_or_drop(buffer: Array, i: Array, row: Array, wanted: Array) -> Array:
    return buffer.at[jnp.where(wanted, i, len(buffer))].set(row, mode="drop")


def vmap_cond(buffers: Array, i: Array, row: Array) -> Array:
    def one(buffer: Array, wanted: Array) -> Array:
        return lax.cond(wanted, lambda: put(buffer, i, row), lambda: buffer)

    return jax.vmap(one)(buffers, row[:GROUPS] > 0)


def vmap_drop(buffers: Array, i: Array, row: Array) -> Array:
    return jax.vmap(put_or_drop, (0, None, None, 0))(buffers, i, row, row[:GROUPS] > 0)


def vmap_while(buffers: Array, i: Array, row: Array) -> Array:
    def one(buffer: Array, count: Array) -> Array:
        return lax.fori_loop(0, count, lambda k, buffer: put(buffer, k, row), buffer)

    return jax.vmap(one)(buffers, (i + jnp.arange(GROUPS)) % GROUPS)


def while_vmap(buffers: Array, i: Array, row: Array) -> Array:
    counts = (i + jnp.arange(GROUPS)) % GROUPS

    def body(k: Array, buffers: Array) -> Array:
        return jax.vmap(put_or_drop, (0, None, None, 0))(buffers, k, row, k < counts)

    return lax.fori_loop(0, counts.max(), body, buffers)


def backward(put: Callable[[Array, Array, Array], Array]) -> Step:
    """The step that pulls the buffer, as a cotangent, back through a scan of writes."""

    def fill(buffer: Array, rows: Array) -> Array:
        return lax.scan(lambda b, x: (put(b, *x), None), buffer, (jnp.arange(len(rows)), rows))[0]

    def gradient(state: State, i: Array, row: Array) -> Result:
        buffer, rows = jax.vjp(fill, state["buffer"], jnp.tile(row, (8, 1)))[1](state["buffer"])
        return state | {"buffer": buffer}, rows

    return gradient


def roll(buffer: Array, i: Array, row: Array) -> Array:
    return jnp.roll(buffer, 1, axis=0).at[0].set(row)


def shift(buffer: Array, i: Array, row: Array) -> Array:
    return jnp.concatenate([buffer[1:], row[None]])


def put_in_ring(buffer: Array, i: Array, row: Array) -> Array:
    return put(buffer, i % len(buffer), row)


def mask(buffer: Array, i: Array, row: Array) -> Array:
    return jnp.where(jnp.arange(len(buffer))[:, None] == i, row, buffer)


def halve_or_mask(buffer: Array, i: Array, row: Array) -> Array:
    return lax.cond(i < 0, lambda: buffer / 2, lambda: mask(buffer, i, row))


def halve_then_put(buffer: Array, i: Array, row: Array) -> Array:
    return put_or_drop(lax.cond(i < 0, lambda: buffer / 2, lambda: buffer), i, row, i >= 0)


def add_one_hot(buffer: Array, i: Array, row: Array) -> Array:
    return buffer + jax.nn.one_hot(i, len(buffer))[:, None] * row


def add_row(buffer: Array, i: Array, row: Array) -> Array:
    return buffer.at[i].add(row)


def add_by_product(buffer: Array, i: Array, row: Array) -> Array:
    rows = row * jnp.arange(8.0)[:, None]
    return buffer + jax.nn.one_hot(i + jnp.arange(8), len(buffer)).T @ rows


def add_rows(buffer: Array, i: Array, row: Array) -> Array:
    return buffer.at[i + jnp.arange(8)].add(row * jnp.arange(8.0)[:, None])


def add_from_devices(spec: PartitionSpec) -> Callable[[Array, Array, Array], Array]:
    """Adds rows that each device has made to a replicated buffer, after moving them to `spec`."""

    def add(buffer: Array, i: Array, row: Array) -> Array:
        mesh, rows = jax.typeof(buffer).sharding.mesh, row * jnp.arange(8.0)[:, None]
        update = i + jnp.arange(8), rows
        for place in (PartitionSpec("x"), spec):
            update = lax.with_sharding_constraint(update, NamedSharding(mesh, place))
        return buffer.at[update[0]].add(update[1])

    return add


def choose_buffer(buffer: Array, i: Array, row: Array) -> Array:
    return jnp.where(row[0] > 0, scatter_rows(buffer, i, row), buffer)


def choose_index(buffer: Array, i: Array, row: Array) -> Array:
    return put_or_drop(buffer, i + jnp.arange(8), row, row[0] > 0)


def put_window(buffer: Array, i: Array, row: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(buffer, jnp.tile(row, (8, 1)), i, 0)


def scatter_rows(buffer: Array, i: Array, row: Array) -> Array:
    return buffer.at[i + jnp.arange(8)].set(row)


def put_folded(buffers: Array, i: Array, row: Array) -> Array:
    at = jnp.arange(GROUPS) * buffers.shape[1] + i
    return buffers.reshape(-1, WIDTH).at[at].set(row).reshape(buffers.shape)


def put_batched(buffers: Array, i: Array, row: Array) -> Array:
    return buffers.at[jnp.arange(GROUPS), i].set(row)


def _twins(faulty: Any, fixed: Any, verdict: str, **options: Any) -> Trap:
    return Trap(on_buffer(faulty), on_buffer(fixed), verdict, **options)


_donating = functools.partial(jax.jit, donate_argnums=0)
_BOTH = "buffer", "other"

TRAPS = {
    "missing donation": Trap(jax.jit(write), _donating(write), "not donated", _BOTH),
    "outer jit": Trap(jax.jit(_donating(write)), _donating(jax.jit(write)), "not donated", _BOTH),
    "dtype drift": Trap(
        _donating(on_buffer(widen)), _donating(write), "not reused", _BOTH, jnp.int16
    ),
    "new leaf": Trap(_donating(grow), so.jit(grow), "not reused", ("other",)),
    "evicted row": Trap(evict, evict_ahead, "copied", cpu_only=True),
    "old buffer read": Trap(read_old, read_new, "copied"),
    "old buffer returned": Trap(return_old, write, "copied"),
    "new buffer returned": Trap(return_new, write, "copied"),
    "swapped leaves": Trap(swap, write, "copied", _BOTH),
    "grad of scan": Trap(backward(put), backward(put_by_operator), "copied", cpu_only=True),
    "scan xs and ys": _twins(scan_over_layers, carry_through_layers, "rewritten", stacked=True),
    "restacked layers": _twins(restack, index_layers, "rewritten", stacked=True),
    "layers put back": _twins(
        put_layers_back, carry_through_layers, "rewritten", stacked=True, cpu_only=True
    ),
    "vmap of cond": _twins(vmap_cond, vmap_drop, "rewritten", stacked=True),
    "vmap of while": _twins(vmap_while, while_vmap, "rewritten", stacked=True),
    "roll": _twins(roll, put_in_ring, "rewritten"),
    "shift": _twins(shift, put_in_ring, "rewritten"),
    "mask": _twins(mask, put, "rewritten"),
    "mask in a branch": _twins(halve_or_mask, halve_then_put, "rewritten"),
    "one-hot": _twins(add_one_hot, add_row, "rewritten"),
    "one-hot product": _twins(add_by_product, add_rows, "rewritten"),
    "where of buffers": _twins(choose_buffer, choose_index, "rewritten"),
    "float32 round trip": _twins(put_as_float32, put, "converted", dtype=jnp.int16),
    "fp8": _twins(put, put_by_operator, "converted", dtype=jnp.float8_e4m3fn, cpu_only=True),
    "sharded window": _twins(put_window, scatter_rows, "gathered", spec=("x",)),
    "sharded fold": _twins(put_folded, put_batched, "gathered", stacked=True, spec=(None, "x")),
    "sharded rows added": _twins(
        *map(add_from_devices, (PartitionSpec("x"), PartitionSpec())), "gathered", spec=()
    ),
}
