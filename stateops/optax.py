"""Optax: optimisers that leave alone the rows of a table that a batch hasn't touched."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from stateops._core.types import Shape

__all__ = ["lazy"]


def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes `optimizer` skip the rows whose gradient is all zero, as lazy Adam does.

    In a parameter of two or more axes, such a row (an index along axis 0) keeps its values and its
    rows of the state. Everything else, step counts included, gets what `optimizer` gives. So a row
    doesn't move by momentum or weight decay between the batches that use it. The update is written
    densely, and under `stateops.in_place` it costs only the rows that a lookup has touched.

    Args:
        optimizer: Any optimiser whose state can be split by rows. Choose the parameters that it
            applies to with `optax.partition` or `optax.masked`.

    Returns:
        An optimiser with the same state, so each loads the other's checkpoints. Its `init` raises
        `ValueError` if a part of that state mixes the rows, as with Adafactor.

    Examples:
        >>> tx, table = stateops.optax.lazy(optax.sgd(1.0, momentum=0.5)), jnp.zeros((2, 1))
        >>> _, state = tx.update(jnp.array([[1.0], [1.0]]), tx.init(table))
        >>> updates, state = tx.update(jnp.array([[1.0], [0.0]]), state)
        >>> updates.tolist(), state[0].trace.tolist()
        ([[-1.5], [0.0]], [[1.5], [1.0]])
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"lazy takes an optimiser, such as optax.adam(1e-3); got {optimizer!r}.")
    inner = optax.with_extra_args_support(optimizer)
    cached_owners = functools.cache(functools.partial(_owners, inner))

    def owners(params: optax.Params) -> list[int | None]:
        leaves, tree = jax.tree.flatten(params)
        types = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
        return cached_owners(tree, types)

    def init(params: optax.Params) -> optax.OptState:
        owners(params)
        return inner.init(params)

    def update(
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, new_state = inner.update(gradients, state, params, **extra_args)
        touched = [_touched_rows(x) for x in jax.tree.leaves(gradients)]
        masks = [None if owner is None else touched[owner] for owner in owners(gradients)]
        return (
            _on_rows(touched, updates, jax.tree.map(jnp.zeros_like, updates)),
            _on_rows(masks, new_state, state),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _is_table(shape: Shape) -> bool:
    return len(shape) >= 2


def _touched_rows(gradient: Array) -> Array | None:
    if not _is_table(jnp.shape(gradient)):
        return None
    return jnp.any(gradient != 0, tuple(range(1, gradient.ndim)))


def _on_rows(
    masks: Sequence[Array | None], new: optax.OptState, old: optax.OptState
) -> optax.OptState:
    """`new`, with the rows of `old` wherever the mask of a leaf is false."""
    new_leaves, tree = jax.tree.flatten(new)
    leaves = []
    for mask, x, y in zip(masks, new_leaves, jax.tree.leaves(old), strict=True):
        if mask is not None:
            x = jnp.where(jnp.expand_dims(mask, range(1, x.ndim)), x, jnp.asarray(y, x.dtype))
        leaves.append(x)
    return jax.tree.unflatten(tree, leaves)


def _owners(
    optimizer: optax.GradientTransformation,
    tree: PyTreeDef,
    types: Sequence[jax.ShapeDtypeStruct],
) -> list[int | None]:
    """For each leaf of the state, the position of the parameter whose rows it has, if any.

    It sees how the state changes when each table gets a number of rows of its own, and when each
    gets narrower. Names and shapes alone would be fooled by a flattened state or a square table.
    """

    def state_for(shapes: Sequence[Shape]) -> optax.OptState:
        params = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, types, strict=True)]
        return jax.eval_shape(optimizer.init, jax.tree.unflatten(tree, params))

    shapes = [x.shape for x in types]
    taller, narrower = list(shapes), list(shapes)
    by_rows: dict[int, int] = {}
    for position, shape in enumerate(shapes):
        if _is_table(shape):
            rows = shape[0] + 1
            while rows in by_rows:
                rows += 1
            by_rows[rows] = position
            taller[position] = rows, *shape[1:]
            narrower[position] = shape[0], *(max(n - 1, 1) for n in shape[1:])

    owners: list[int | None] = []
    probes = map(jax.tree.leaves, (state_for(taller), state_for(narrower)))
    leaves = jax.tree.leaves_with_path(state_for(shapes))
    for (path, leaf), tall, narrow in zip(leaves, *probes, strict=True):
        if leaf.shape == tall.shape == narrow.shape:
            owners.append(None)
            continue
        owner = by_rows.get(tall.shape[0]) if tall.shape[1:] == leaf.shape[1:] else None
        if owner is None or leaf.shape[0] != shapes[owner][0] or leaf.shape == tall.shape:
            raise ValueError(
                f"lazy can't split state{keystr(path)}, of shape {list(leaf.shape)}, by the rows "
                "of a parameter. Give the tables an optimiser that keeps its state for each row, "
                "such as Adam, and keep this one for the rest with optax.partition."
            )
        owners.append(owner)
    return owners
