"""What to call a loop's carry: its path in the loop's body, or else where it comes from."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from stateops._core import compat
from stateops._explain import follow
from stateops._explain.carries import changed_in_loops
from stateops._explain.flow import WRITES, Value
from stateops._explain.program import Program
from stateops._explain.sources import Frame

# The sizes and names of the arrays that a loop changes, in order.
Carried = list[tuple[int, str]]


def name_carries(
    program: Program, jaxpr: Jaxpr, carries: Sequence[Value], paths: Mapping[Value, str]
) -> list[str]:
    """A distinct name for each of `carries`. `paths` has those of the program's parameters."""
    if not carries:
        return []
    written: dict[Frame | None, list[Carried]] = collections.defaultdict(list)
    for eqn in _loops(jaxpr):
        written[compat.user_line(eqn)].append(_carried(eqn))
    compiled = changed_in_loops(program, 0)
    names, counts = [], collections.Counter[str]()
    for carry in carries:
        line = next(program.flow.module.stack(carry.instruction), None)
        label = _path(carry, compiled, written[line]) or _origin(program, carry, paths)
        name = f"loop carry {label}{carry.shape.dtype}{list(carry.shape.dims)}"
        counts[name] += 1
        names.append(f"<{name}>" if counts[name] == 1 else f"<{name} #{counts[name]}>")
    return names


def _loops(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in compat.open_jaxpr(jaxpr).eqns:
        if eqn.primitive.name in ("scan", "while"):
            yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _loops(inner)


def _carried(loop: JaxprEqn) -> Carried:
    if loop.primitive.name == "scan":
        body = compat.open_jaxpr(loop.params["jaxpr"])
        first, count = compat.scan_counts(loop.params)
    else:
        body = compat.open_jaxpr(loop.params["body_jaxpr"])
        first, count = loop.params["body_nconsts"], len(loop.outvars)
    names = body.debug_info.safe_arg_names(len(body.invars))[first : first + count]
    stacked = ["output"] * (len(loop.outvars) - count)
    sizes = [math.prod(getattr(var.aval, "shape", ())) for var in loop.outvars]
    return list(zip(sizes, [*names, *stacked], strict=True))


def _path(carry: Value, compiled: list[Value], candidates: list[Carried]) -> str:
    """XLA drops some carries and keeps the order of the rest, so a name is sure if none is gone."""
    size = carry.shape.size
    alike = [x for x in compiled if x.instruction is carry.instruction and x.shape.size == size]
    alike = [x for x in alike if x.loops == carry.loops]
    found = set()
    for carried in candidates:
        names = [name for other, name in carried if other == size]
        if len(names) == len(alike):
            found.add(names[alike.index(carry)])
    name = found.pop() if len(found) == 1 else ""
    return f"{name}: " if name else ""


def _origin(program: Program, carry: Value, paths: Mapping[Value, str]) -> str:
    if carry.is_gradient:
        return "in the backward pass: "
    kept = {*WRITES, *follow.COPIES, *follow.CONVERTS, "bitcast", "join"}
    *_, start = follow.reach(carry, lambda x: x.operands[:1] if x.op in kept else [])
    if start in paths:
        return f"from {paths[start]}: "
    source = program.source([start])
    return f"from {source}: " if source.line else ""
