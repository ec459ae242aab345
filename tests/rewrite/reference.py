"""Runs a jaxpr in NumPy, ten times quicker than XLA compiles it. Sweeps check it against XLA."""

import numpy as np
from helpers import moves
from jax import lax
from jax.extend.core import Literal

from stateops._core import compat

MODES = lax.GatherScatterMode
UFUNCS = {
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod},
    **{"min": np.minimum, "max": np.maximum, "floor": np.floor, "sign": np.sign, "eq": np.equal},
    **{"ne": np.not_equal, "lt": np.less, "gt": np.greater, "ge": np.greater_equal},
    **{"le": np.less_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    **{"neg": np.negative, "abs": np.abs, "square": np.square, "is_finite": np.isfinite},
    **{"xor": np.bitwise_xor, "shift_left": np.left_shift, "pow": np.power, "lt_to": np.less},
    **dict.fromkeys(["stop_gradient", "stateops_retype", "copy", "name"], lambda x: x),
}
REDUCTIONS = {
    **{"reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum},
    **{"reduce_min": np.minimum, "reduce_or": np.bitwise_or, "reduce_and": np.bitwise_and},
}
CALLS = {"jit", "remat2", "custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"}
CALLS |= {"stateops_unchecked"}


def evaluate(jaxpr, *args):
    consts, jaxpr = getattr(jaxpr, "consts", ()), compat.open_jaxpr(jaxpr)
    consts = map(np.asarray, consts)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms):
        return [
            np.asarray(x.val, x.aval.dtype) if isinstance(x, Literal) else env[x] for x in atoms
        ]

    for eqn in (eqn for eqn in jaxpr.eqns if eqn.outvars):
        with np.errstate(all="ignore"):
            results = apply(eqn, *read(eqn.invars))
        results = results if eqn.primitive.multiple_results else [results]
        for var, x in zip(eqn.outvars, results, strict=True):
            env[var] = np.asarray(x).astype(var.aval.dtype)
    return read(jaxpr.outvars)


def apply(eqn, *args):
    name, p, out = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
    x = args[0] if args else None
    if name in UFUNCS:
        return UFUNCS[name](*args)
    if name in ("scan", "while"):
        return (scan if name == "scan" else loop)(p, args)
    if name.startswith("scatter"):
        return scatter(UFUNCS.get(name.removeprefix("scatter-"), lambda _, new: new), p, *args)
    if name in REDUCTIONS:
        return REDUCTIONS[name].reduce(x, p["axes"])
    if name in CALLS:
        return evaluate(p.get("jaxpr") or p["call_jaxpr"], *args)
    match name:
        case "cond":
            return evaluate(p["branches"][x], *args[1:])
        case "optimization_barrier":
            return args
        case "stateops_depends_on" | "stateops_guard" | "stateops_check":
            return args[: len(eqn.outvars)] if eqn.primitive.multiple_results else x
        case "platform_index":
            return next(k for k, names in enumerate(p["platforms"]) if "cpu" in (names or ["cpu"]))
        case "split":
            return np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"])
        case "unstack":
            return list(np.moveaxis(x, p["axis"], 0))
        case "tile":
            return np.tile(x, p["reps"])
        case "rev":
            return np.flip(x, p["dimensions"])
        case "integer_pow":
            return x ** p["y"]
        case "pad":
            return pad(p["padding_config"], out, *args)
        case "reshape" | "squeeze":
            return x.reshape(out.shape)
        case "broadcast_in_dim":
            return spread(x, p["broadcast_dimensions"], out.shape)
        case "iota":
            return spread(np.arange(out.shape[p["dimension"]]), [p["dimension"]], out.shape)
        case "slice":
            strides = p["strides"] or [1] * x.ndim
            return x[tuple(map(slice, p["start_indices"], p["limit_indices"], strides))]
        case "concatenate":
            return np.concatenate(args, p["dimension"])
        case "stack":
            return np.stack(args, p["axis"])
        case "transpose":
            return x.transpose(p["permutation"])
        case "dot_general":
            return product(p["dimension_numbers"], *args)
        case "div":
            return np.trunc(x / args[1]) if x.dtype.kind == "i" else x / args[1]
        case "bitcast_convert_type":
            return x.view(out.dtype)
        case "convert_element_type" if out.dtype.kind == "i" and x.dtype == np.float32:
            info = np.iinfo(out.dtype)
            return np.clip(np.nan_to_num(x.astype(np.float64)), info.min, info.max)
        case "convert_element_type":
            return x
        case "dynamic_slice":
            return x[window(x, args[1:], out.shape)[0]]
        case "dynamic_update_slice":
            x = x.copy()
            x[window(x, args[2:], args[1].shape)[0]] = args[1]
            return x
        case "gather":
            return gather(p, out, *args)
        case "ragged_copy":
            return [ragged_copy(*args)]
        case "ragged_take":
            return ragged_take(out, *args)
    return eqn.primitive.bind(*args, **p)


def pad(config, out, x, padding):
    axes = zip(config, x.shape, strict=True)
    places = [low + (gap + 1) * np.arange(n) for (low, _, gap), n in axes]
    inside = [(at >= 0) & (at < n) for at, n in zip(places, out.shape, strict=True)]
    padded = np.full(out.shape, padding)
    padded[np.ix_(*(at[kept] for at, kept in zip(places, inside, strict=True)))] = x[
        np.ix_(*inside)
    ]
    return padded


def product(numbers, x, y):
    (contracted, batch), labels = numbers, [list(range(x.ndim)), list(range(10, 10 + y.ndim))]
    for left, right in (*zip(*contracted, strict=True), *zip(*batch, strict=True)):
        labels[1][right] = left
    free = [k for k in (*labels[0], *labels[1]) if k not in (*contracted[0], *batch[0])]
    return np.einsum(x.astype(float), labels[0], y.astype(float), labels[1], [*batch[0], *free])


def copied_rows(source, destination, *segments):
    for at in np.ndindex(segments[0].shape[:-1]):
        rows = source.shape[len(at)], destination.shape[len(at)]
        pairs = list(moves(rows, *(x[at] for x in segments)))
        assert len({to for _, to in pairs}) == len(pairs), "the kernel's segments must not overlap"
        own = [k % n for k, n in zip(at, source.shape, strict=False)]  # a source may be shared
        yield from (((*own, read), (*at, to)) for read, to in pairs)


def ragged_copy(source, destination, *segments):
    result = destination.copy()
    for read, to in copied_rows(source, destination, *segments):
        result[to] = source[read].reshape(result[to].shape)
    return result


def ragged_take(source, cotangent, *segments):
    taken, left = np.zeros(source.shape, source.dtype), cotangent.copy()
    for read, to in copied_rows(source, cotangent, *segments):
        taken[read] += cotangent[to].reshape(taken[read].shape)
        left[to] = 0
    return taken, left


def spread(x, axes, shape):
    sizes = dict(zip(axes, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def window(x, starts, sizes):
    """The slices of the window, moved into bounds, and whether it was within them."""
    moved = [min(max(int(i), 0), n - k) for i, n, k in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(i, i + k) for i, k in zip(moved, sizes, strict=True)), moved == list(starts)


def windows(x, indices, sizes, axes, batch_axes, index_batch_axes):
    for at in np.ndindex(indices.shape[:-1]):
        starts = np.zeros(x.ndim, np.int64)
        starts[list(axes)] = indices[at]
        starts[list(batch_axes)] = [at[i] for i in index_batch_axes]
        yield at, *window(x, starts, sizes)


def gather(p, out, x, indices):
    inner, _, *numbers = p["dimension_numbers"]
    result = np.empty(out.shape, out.dtype)
    rows = np.moveaxis(result, inner, range(-len(inner), 0))
    for at, key, inside in windows(x, indices, p["slice_sizes"], *numbers):
        fills = not inside and p["mode"] == MODES.FILL_OR_DROP
        rows[at] = p["fill_value"] if fills else x[key].reshape(rows[at].shape)
    return result


def scatter(combine, p, x, indices, updates):
    inner, inserted, *numbers = p["dimension_numbers"]
    x, spans = x.copy(), (updates.shape[i] for i in inner)
    sizes = [1 if i in (*inserted, *numbers[1]) else next(spans) for i in range(x.ndim)]
    rows = np.moveaxis(updates, inner, range(-len(inner), 0))
    for at, key, inside in windows(x, indices, sizes, *numbers):
        if inside or p["mode"] == MODES.CLIP:
            x[key] = combine(x[key], np.reshape(rows[at], sizes))
    return x


def loop(p, args):
    a, b = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    carry = args[b:]
    while (going := evaluate(p["cond_jaxpr"], *args[:a], *carry)[0]).any():
        new = evaluate(p["body_jaxpr"], *args[a:b], *carry)
        carry = [np.where(going.T, x.T, y.T).T for x, y in zip(new, carry, strict=True)]
    return carry


def scan(p, args):
    a, b = compat.scan_counts(p)
    carry, ys, step = args[a : a + b], [], -1 if p["reverse"] else 1
    for k in range(p["length"])[::step]:
        results = evaluate(p["jaxpr"], *args[:a], *carry, *(x[k] for x in args[a + b :]))
        carry = results[:b]
        ys.append(results[b:])
    return [*carry, *map(np.stack, zip(*ys[::step], strict=True))]
