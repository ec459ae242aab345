"""The report on an intercepted `jit`, which comes as flat lists of arrays with names."""

import dataclasses
import itertools
import re
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, subjaxprs

from stateops._core import compat
from stateops._core.arrays import describe, nbytes
from stateops._core.interception import Params
from stateops._explain import causes, follow, sources
from stateops._explain.advice import report_on
from stateops._explain.api import quiet_about_donation
from stateops._explain.findings import Leaf
from stateops._explain.flow import Value, origin
from stateops._explain.program import Program
from stateops._explain.report import Report
from stateops._explain.slots import Slot, is_state
from stateops._explain.thresholds import Options, is_most
from stateops._steps import programs

# The argument that a leaf's name starts with. The items of `*args` are arguments of their own.
_ARGUMENT = re.compile(r"(?:args|kwargs)\[[^\]]*\]|\w*")
_LOOPS_AND_WRITES = ("scan", "while", "cond", "scatter", "dynamic_update_slice")


@dataclasses.dataclass(frozen=True)
class Undonated:
    """An argument that isn't donated, and has large leaves that may come back updated."""

    name: str
    operands: tuple[int, ...]  # the positions of all its leaves
    returned: dict[int, int]  # the result for each large one
    paths: frozenset[str]  # of those, in the report
    is_plainly_state: bool  # whether the program shows it, by a partial write or a gradient step


@dataclasses.dataclass(frozen=True)
class Judged:
    """A report in which every `undonated` argument fails, until the calls show which should."""

    report: Report
    undonated: tuple[Undonated, ...] = ()


def is_single_operation(params: Params) -> bool:
    """Whether this is one of JAX's own functions, such as `jnp.tanh`, and updates no buffer."""
    return _is_jaxs_own(params) and not _loops_or_writes(params["jaxpr"])


def _is_jaxs_own(params: Params) -> bool:
    """Whether JAX made this `jit` itself, to run an operation that was called eagerly."""
    file = compat.open_jaxpr(params["jaxpr"]).debug_info.func_filename or ""
    return sources.is_in_jax(file) and not any(params["donated_invars"])


def _loops_or_writes(jaxpr: Jaxpr) -> bool:
    jaxpr = compat.open_jaxpr(jaxpr)
    if any(eqn.primitive.name.startswith(_LOOPS_AND_WRITES) for eqn in jaxpr.eqns):
        return True
    return any(map(_loops_or_writes, subjaxprs(jaxpr)))


def judge_call(operands: Sequence[object], params: Params, options: Options) -> Judged:
    """Compiles the program as the call is about to. What can't be judged gets no pass."""
    try:
        with quiet_about_donation():
            traced = compat.traced_jit(operands, params)
            program = Program(traced.lower(), options)
            names = _names(params)
            step = _running_step()
            if step is not None:
                names = _with_paths(names, params["donated_invars"], step)
            state = _state(program, params, names, _how_to_donate(params, step))
            report = report_on(params["name"], program, traced, list(state.values()))
    except Exception as error:  # the user's program must go on, and raises any error of its own
        remedy = causes.UNREADABLE.remedy.format(f"{type(error).__name__}: {error}")
        leaf = Leaf("<the program>", 0, "unknown", ok=False, remedy=remedy)
        return Judged(Report(params["name"], (leaf,), ()))
    return Judged(report, _undonated(program, names, state))


def _names(params: Params) -> list[str]:
    count = len(params["donated_invars"])
    names = compat.open_jaxpr(params["jaxpr"]).debug_info.safe_arg_names(count)
    is_clear = len(set(filter(None, names))) == sum(map(bool, names))
    return [name if name and is_clear else f"args[{i}]" for i, name in enumerate(names)]


def _running_step() -> programs.Program | None:
    """The step of ours that makes this call, if one does."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename == programs.__file__:
            return frame.f_locals["self"]
    return None


def _with_paths(names: list[str], donated: Sequence[bool], step: programs.Program) -> list[str]:
    """A step passes its whole state as one list, which is the first thing that it donates."""
    lists = [i for i, name in enumerate(names) if donated[i] and name.endswith("[0]")]
    if not lists:
        return names
    first = lists[0]
    return [*names[:first], *step.names, *names[first + len(step.names) :]]


def _how_to_donate(params: Params, step: programs.Program | None) -> str:
    if _is_jaxs_own(params):
        return "Outside a jit nothing is written in place: move it into one that donates the array"
    if step is not None:
        return "No call's {} is used again: add it to the state_argnums of stateops.jit"
    return "No call's {} is used again: donate it in the jit"


def _state(program: Program, params: Params, names: list[str], advice: str) -> dict[int, Slot]:
    """By operand: each `Ref`, each donated leaf, and each large one that comes back changed."""
    lowered = program.lowered
    numbers, count = compat.parameter_numbers(lowered)
    infos, _ = lowered.args_info
    types = compat.result_types(lowered, refs=True)
    returned = _pair(program, params, names)
    ref_outputs = iter(range(len(compat.result_types(lowered)), len(types)))
    state = {}
    for i, (name, info) in enumerate(zip(names, infos, strict=True)):
        output = next(ref_outputs) if compat.is_ref(info) else returned.get(i)
        if output is None and not (info.donated and nbytes(info) >= program.options.min_bytes):
            continue
        argument = _argument(name)
        state[i] = Slot(
            path=name,
            nbytes=nbytes(info),
            donated=info.donated or compat.is_ref(info),
            parameter=numbers.get(i),
            output=output,
            before=describe(info),
            after=None if output is None else describe(types[output]),
            argument=argument,
            role="spare" if output is None else "state",
            how_to_donate=advice.replace("{}", argument),
        )
    for parameter, output in enumerate(ref_outputs, count):
        text = describe(types[output])
        path = f"<closed-over Ref {text}>"
        state[-1 - output] = Slot(  # it is no operand, so it gets a key that none has
            path=path,
            nbytes=nbytes(types[output]),
            donated=True,
            parameter=parameter,
            output=output,
            before=text,
            after=text,
            argument=path,
        )
    return state


def _argument(name: str) -> str:
    match = _ARGUMENT.match(name)
    return match[0] if match else name


class _Fit(NamedTuple):
    """How likely it is that a result is the next value of an operand. Likelier compares greater."""

    is_computed_from_it: bool = False
    has_its_buffer: bool = False
    keeps_its_values: bool = False
    shared_path: int = 0


def _same_ending(name: str, other: str) -> int:
    pairs = zip(reversed(name), reversed(other), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _pair(program: Program, params: Params, names: list[str]) -> dict[int, int]:
    """The result that each operand becomes, by the flow of data, and then by its name."""
    numbers, _ = compat.parameter_numbers(program.lowered)
    inputs = {program.parameters[number]: i for i, number in numbers.items() if i >= 0}
    donated = params["donated_invars"]
    count = len(compat.result_types(program.lowered))
    paths = compat.open_jaxpr(params["jaxpr"]).debug_info.safe_result_paths(count)
    scored = []
    for output, new in enumerate(program.outputs[:count]):
        donor = program.donor(output)
        if donor is not None and donor in inputs:
            scored.append((_Fit(), inputs[donor], output))
        if new.shape.nbytes < program.options.min_bytes:
            continue
        for old in follow.elementwise_sources(new):
            if old not in inputs or not _is_alike(old, new):
                continue
            i = inputs[old]
            if donated[i] or origin(new) is not old:
                is_kept = is_most(program.held(old).get(new, 0), old.shape.size)
                fit = _Fit(True, old is donor, is_kept, _same_ending(names[i], paths[output]))
                scored.append((fit, i, output))
    returned: dict[int, int] = {}
    taken: set[int] = set()
    scored.sort(key=lambda x: x[1:])  # among equals, the first goes with the first
    for _, i, output in sorted(scored, key=lambda x: x[0], reverse=True):
        if i not in returned and output not in taken:
            returned[i] = output
            taken.add(output)
    return returned


def _is_alike(old: Value, new: Value) -> bool:
    return (old.shape.dtype, old.shape.dims) == (new.shape.dtype, new.shape.dims)


def _undonated(program: Program, names: list[str], state: dict[int, Slot]) -> tuple[Undonated, ...]:
    by_argument: dict[int | str, dict[int, Slot]] = {}
    for i, slot in state.items():
        if not slot.donated:
            by_argument.setdefault(slot.argument, {})[i] = slot
    undonated = []
    for argument, slots in by_argument.items():
        as_arrays = (dataclasses.replace(slot, role="array") for slot in slots.values())
        undonated.append(
            Undonated(
                name=str(argument),
                operands=tuple(i for i, name in enumerate(names) if _argument(name) == argument),
                returned={i: slot.output for i, slot in slots.items() if slot.output is not None},
                paths=frozenset(slot.path for slot in slots.values()),
                is_plainly_state=any(is_state(program, slot) for slot in as_arrays),
            )
        )
    return tuple(undonated)
