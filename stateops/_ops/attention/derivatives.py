"""The derivatives of attention. The first need memory linear in the length.

`_save_p` is the forward pass, which keeps each query's softmax statistics. `_tangent_p` is linear
in the tangents, and `_gradient_p` is its transpose, the backward pass. JAX couldn't derive that
one, since a loop of unknown length has no transpose. Higher derivatives come from the reference.
"""

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.tree_util import PyTreeDef

from stateops._core.tracing import broadcasting, mesh_of
from stateops._core.unchecked import unchecked_indices
from stateops._ops.attention import binding, blocks
from stateops._ops.attention.case import (
    Backend,
    Case,
    Operands,
    Options,
    Saved,
    TrainingBackend,
    over_batch,
)
from stateops._ops.attention.registry import BACKENDS
from stateops._ops.attention.xla import reference

Tangents = Sequence[Array | ad.Zero]
Names = tuple[str, ...]
Forward = Callable[[Operands], Array]


def jvp(
    primals: Sequence[Array], tangents: Tangents, tree: PyTreeDef, options: Options
) -> tuple[Array, Array]:
    """Attention and its tangent, in the dtype of the sums."""
    if options.implementation == "xla":
        types = _saved_types(tree.unflatten(map(jax.typeof, primals)), options, ())[:1]
        (out,), (tangent,) = _jvp_of_plain(
            lambda *arrays: [reference(options, tree.unflatten(arrays))], types, primals, tangents
        )
        return out, tangent
    saved, tangent = _saved_and_tangent(primals, tangents, tree, options)
    return saved.out, tangent


def _save_jvp(
    primals: Sequence[Array],
    tangents: Tangents,
    *,
    tree: PyTreeDef,
    options: Options,
    wanted: Names,
) -> tuple[list[Array], Tangents]:
    saved, tangent = _saved_and_tangent(primals, tangents, tree, options)
    # What takes the statistics is differentiated as a function of the operands alone.
    return list(saved), [tangent, ad.Zero(jax.typeof(saved.statistics).to_tangent_aval())]


def _saved_and_tangent(
    primals: Sequence[Array], tangents: Tangents, tree: PyTreeDef, options: Options
) -> tuple[Saved, Array]:
    params = {"tree": tree, "options": options}
    saved = Saved(*_save_p.bind(*primals, **params, wanted=()))
    named = tree.unflatten(tangents)._asdict().items()
    moving = {name: t for name, t in named if t is not None and _moves(t)}
    (tangent,) = _tangent_p.bind(*primals, *saved, *moving.values(), **params, wanted=tuple(moving))
    return saved, tangent


def _moves(tangent: Array | ad.Zero) -> bool:
    return type(tangent) is not ad.Zero and jax.typeof(tangent).dtype != jax.dtypes.float0


def _trainer(case: Case) -> Backend:
    """The back end that was named if it has this pass, and otherwise the automatic choice."""
    name = case.options.implementation
    serves = name == "blocks" or (name == "native" and not case.wanted)
    return BACKENDS.resolve(name if serves else None, case)


def _saved_types(x: Operands, options: Options, wanted: Names) -> list[ShapedArray]:
    return [binding.by_query(x, width, x.sum_dtype) for width in (options.value_dim, 2)]


def _gradient_types(x: Operands, options: Options, wanted: Names) -> list[ShapedArray]:
    def like(operand: ShapedArray) -> ShapedArray:
        axes = x.batch_axes
        spec = jax.P(*tuple(x.q.sharding.spec)[:axes], *tuple(operand.sharding.spec)[axes:])
        sharding = (x.q if any(spec[:axes]) else operand).sharding.update(spec=spec)
        return operand.update(shape=x.whole_batch(operand), sharding=sharding, weak_type=False)

    return [like(getattr(x, name)) for name in wanted]


def _pushed(forward: Forward, wanted: Names, x: Operands, *tangents: Array) -> list[Array]:
    """The tangent of `forward(x)`."""

    def one(x: Operands, *tangents: Array) -> list[Array]:
        moving = [getattr(x, name) for name in wanted]
        return [jax.jvp(_of_some(forward, x, wanted), moving, list(tangents))[1]]

    return over_batch(one, x, *tangents)


def _pulled(forward: Forward, wanted: Names, x: Operands, cotangent: Array) -> list[Array]:
    """The gradients of `forward(x)`."""

    def one(x: Operands, cotangent: Array) -> list[Array]:
        moving = [getattr(x, name) for name in wanted]
        return list(jax.vjp(_of_some(forward, x, wanted), *moving)[1](cotangent))

    return over_batch(one, x, cotangent)


def _of_some(forward: Forward, x: Operands, names: Names) -> Callable[..., Array]:
    return lambda *arrays: forward(x._replace(**dict(zip(names, arrays, strict=True))))


def _tangent(
    backend: TrainingBackend, case: Case, x: Operands, out: Array, _: Array, *tangents: Array
) -> list[Array]:
    return _pushed(lambda x: backend.save(case, x).out, case.wanted, x, *tangents)


def _gradients(
    backend: TrainingBackend,
    case: Case,
    x: Operands,
    out: Array,
    statistics: Array,
    cotangent: Array,
) -> list[Array]:
    peak, inverse = jnp.split(statistics, 2, -1)
    sees = inverse != 0  # the other queries, and their results, may be NaN
    mean = jnp.where(sees, (cotangent * out).sum(-1, keepdims=True), 0)
    statistics = jnp.concatenate(jnp.broadcast_arrays(peak, inverse, mean), -1)
    found = dict(backend.gradients(case, x, statistics, cotangent))

    inner = tuple(range(x.batch_axes, x.q.ndim))  # the tokens, the heads and the width
    found["scale"] = jnp.where(sees, found["q"] * x.q.astype(x.sum_dtype), 0).sum(inner)
    found["q"] *= jnp.expand_dims(x.scale, inner)
    if x.sinks is not None:
        others = *inner[:-2], inner[-1]
        weights = jnp.where(sees, jnp.exp(jnp.expand_dims(x.sinks, others) - peak) * inverse, 0)
        sums = -(weights * mean).sum(others)
        found["sinks"] = jnp.broadcast_to(sums, x.whole_batch(x.sinks))
    return [found[name].astype(getattr(x, name).dtype) for name in case.wanted]


def _transpose(
    cotangents: Tangents, *arrays: Array, tree: PyTreeDef, options: Options, wanted: Names
) -> list[Array | None]:
    known = arrays[: -len(wanted)]
    linear = {
        name: tangent.aval
        for name, tangent in zip(wanted, arrays[len(known) :], strict=True)
        if ad.is_undefined_primal(tangent)
    }
    found = {}
    if type(cotangents[0]) is not ad.Zero:
        params = {"tree": tree, "options": options, "wanted": tuple(linear)}
        gradients = _gradient_p.bind(*known, cotangents[0], **params)
        for (name, aval), gradient in zip(linear.items(), gradients, strict=True):
            shared = [i for i, size in enumerate(aval.shape) if size != gradient.shape[i]]
            found[name] = gradient.sum(shared, keepdims=True) if shared else gradient
    return [*(None for _ in known), *map(found.get, wanted)]


def _differentiate_by_reference(primitive: Primitive, derive: Callable[..., list[Array]]) -> None:
    """Gives `primitive` the JVP of `derive(reference, wanted, x, ...)`, which computes the same."""

    def rule(
        primals: Sequence[Array],
        tangents: Tangents,
        *,
        tree: PyTreeDef,
        options: Options,
        wanted: Names,
    ) -> tuple[list[Array], list[Array]]:
        def plain(*arrays: Array) -> list[Array]:
            x, (_, _, *linear) = binding.split(tree, arrays)
            return derive(lambda x: reference(options, x), wanted, x, *linear)

        params = {"tree": tree, "options": options, "wanted": wanted}
        types, _ = primitive.abstract_eval(*map(jax.typeof, primals), **params)
        return _jvp_of_plain(plain, types, primals, tangents)

    ad.primitive_jvps[primitive] = rule


def _jvp_of_plain(
    plain: Callable[..., list[Array]],
    types: list[ShapedArray],
    primals: Sequence[Array],
    tangents: Tangents,
) -> tuple[list[Array], list[Array]]:
    """The JVP of a function that knows no explicit mesh axes, and has results of these `types`."""
    moving = [i for i, tangent in enumerate(tangents) if _moves(tangent)]
    mesh = mesh_of(*map(jax.typeof, primals))
    context = contextlib.ExitStack()
    fun = unchecked_indices(broadcasting()(plain))
    if mesh.explicit_axes:
        context.enter_context(jax.sharding.use_abstract_mesh(mesh))
        specs = [aval.sharding.spec for aval in types]
        fun = jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=specs)

    def of_moving(*arrays: Array) -> list[Array]:
        given = dict(zip(moving, arrays, strict=True))
        return fun(*(given.get(i, a) for i, a in enumerate(primals)))

    with context:
        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


_save_p = binding.define(
    "attention_save", _saved_types, _trainer, lambda backend, case, x: backend.save(case, x)
)
_tangent_p = binding.define(
    "attention_tangent",
    lambda *call: _saved_types(*call)[:1],
    lambda _: blocks.IMPLEMENTATION,
    _tangent,
)
_gradient_p = binding.define("attention_gradient", _gradient_types, _trainer, _gradients)
ad.primitive_jvps[_save_p] = _save_jvp
ad.primitive_transposes[_tangent_p] = _transpose
_differentiate_by_reference(_tangent_p, _pushed)
_differentiate_by_reference(_gradient_p, _pulled)
