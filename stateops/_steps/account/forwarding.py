"""Whether a jaxpr returns a value as it got it, perhaps through calls, loops and transposes.

An NNX transform gives every Variable a new tracer, even one that it has only read.
"""

from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from stateops._core import compat

# The primitives that just run their one jaxpr on their operands.
_CALLS = ("jit", "remat2", "closed_call", "eval_jaxpr", "in_place", "shard_map")


class Source(NamedTuple):
    """The input of a jaxpr that an output is, with its axes in the order `axes`."""

    input: int
    axes: tuple[int, ...]


def sources(jaxpr: Jaxpr | ClosedJaxpr) -> list[Source | None]:
    """The source of each output, or `None` for one that is computed."""
    body = compat.open_jaxpr(jaxpr)
    known: dict[int, Source] = {}
    for i, var in enumerate(body.invars):
        known[id(var)] = Source(i, tuple(range(getattr(var.aval, "ndim", 0))))
    for eqn in body.eqns:
        if not any(id(var) in known for var in eqn.invars):
            continue
        for var, source in zip(eqn.outvars, _through(eqn), strict=True):
            if source is None:
                continue
            operand = known.get(id(eqn.invars[source.input]))
            if operand is not None:
                known[id(var)] = Source(operand.input, tuple(operand.axes[i] for i in source.axes))
    return [known.get(id(var)) for var in body.outvars]


def _through(eqn: JaxprEqn) -> list[Source | None]:
    """The source of each result of `eqn` among its operands."""
    name, params = eqn.primitive.name, eqn.params
    if name == "transpose":
        return [Source(0, tuple(params["permutation"]))]
    if name == "scan":
        consts, carries = compat.scan_counts(params)
        found = sources(params["jaxpr"])
        stacked = [_stacked(x, consts + carries) for x in found[carries:]]
        return _carried(found[:carries], consts) + stacked
    if name == "while":
        carried = _carried(sources(params["body_jaxpr"]), params["body_nconsts"])
        return [_shifted(x, params["cond_nconsts"]) for x in carried]
    if name == "cond":
        results = zip(*map(sources, params["branches"]), strict=True)
        return [_shifted(_agreed(x), 1) for x in results]  # operand 0 chooses the branch
    if name in _CALLS:
        (body,) = jaxprs_in_params(params)
        return sources(body)
    return [None] * len(eqn.outvars)


def _carried(found: list[Source | None], first: int) -> list[Source | None]:
    """Those of a loop's carries, the first of which is input `first`, that no iteration changes."""
    unchanged: list[Source | None] = []
    for position, source in enumerate(found, first):
        if source is not None and source == Source(position, tuple(sorted(source.axes))):
            unchanged.append(source)
        else:
            unchanged.append(None)
    return unchanged


def _agreed(by_branch: tuple[Source | None, ...]) -> Source | None:
    if len(set(by_branch)) != 1:
        return None
    return by_branch[0]


def _stacked(source: Source | None, first_scanned: int) -> Source | None:
    if source is None or source.input < first_scanned:
        return None
    return Source(source.input, (0, *(axis + 1 for axis in source.axes)))


def _shifted(source: Source | None, by: int) -> Source | None:
    if source is None:
        return None
    return Source(source.input + by, source.axes)
