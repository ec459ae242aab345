"""Runs a jaxpr in NumPy, ten times quicker than XLA compiles it. Sweeps check it against XLA."""

import numpy as np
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
    "stop_gradient": lambda x: x,
    "stateops_retype": lambda x: x,
}


def evaluate(jaxpr, *args):
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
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
    match name:
        case "cond":
            return evaluate(p["branches"][x], *args[1:])
        case "jit" | "remat2" | "custom_jvp_call" | "custom_vjp_call":
            return evaluate(p.get("jaxpr") or p["call_jaxpr"], *args)
        case "optimization_barrier":
            return args
        case "reshape" | "squeeze":
            return x.reshape(out.shape)
        case "broadcast_in_dim":
            return spread(x, p["broadcast_dimensions"], out.shape)
        case "iota":
            return spread(np.arange(out.shape[p["dimension"]]), [p["dimension"]], out.shape)
        case "slice":
            return x[tuple(map(slice, p["start_indices"], p["limit_indices"]))]
        case "concatenate":
            return np.concatenate(args, p["dimension"])
        case "stack":
            return np.stack(args, p["axis"])
        case "transpose":
            return x.transpose(p["permutation"])
        case "dot_general" if x.ndim == 1:
            return np.dot(*args)
        case "reduce_sum":
            return x.sum(p["axes"])
        case "div" if x.dtype == np.float32:
            return x / args[1]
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
            y, written = args[1].copy(), np.zeros(len(args[1]), int)
            for n, read, at in zip(*args[2:], strict=True):
                y[at : at + n] = x[read : read + n]
                written[at : at + n] += 1
            assert written.max() <= 1, "the kernel's segments must not overlap"
            return [y]
    return eqn.primitive.bind(*args, **p)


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
