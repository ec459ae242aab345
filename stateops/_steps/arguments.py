"""Which arguments of a step are its state, and the options of `jax.jit` that follow from that."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stateops._core.indices import static_int
from stateops._core.types import PyTree

Args = tuple[PyTree, ...]
Kwargs = dict[str, PyTree]
StepFunction = Callable[..., PyTree]
JitOptions = dict[str, Any]  # the keywords of `jax.jit`, which differ between its versions

OMITTED = object()  # stands for a static argument


def name_of(fun: Callable[..., object]) -> str:
    """What messages call a step function, which may be a partial or an object."""
    return getattr(getattr(fun, "func", fun), "__name__", type(fun).__name__)


def positional_names(fun: Callable[..., object]) -> list[str]:
    """The names of the parameters of `fun` that can be given by position."""
    parameters = inspect.signature(fun).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def argument_name(names: Sequence[str], position: int) -> str:
    """The name of a positional argument, given those of the function's parameters."""
    return names[position] if position < len(names) else f"args[{position}]"


def by_name(args: Args, kwargs: Kwargs) -> dict[str, PyTree]:
    """The arguments that aren't `None`, by what messages call them."""
    named = {f"args[{i}]": x for i, x in enumerate(args)}
    named |= {f"kwargs[{key!r}]": x for key, x in kwargs.items()}
    return {name: x for name, x in named.items() if x is not None}


def read_positions(value: int | Sequence[int], name: str) -> tuple[int, ...]:
    """The option `name`, which is one position or several different ones."""
    items = value if isinstance(value, Sequence) else [value]
    positions = tuple(static_int(i, name) for i in items)
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"{name} must be one position or several different ones; got {value!r}.")
    return positions


class Arguments:
    """The roles of the arguments of a step function.

    Attributes:
        state: The positions of the state arguments.
        names: What messages call each of them.
        static: The positions of the static arguments.
        donated: The options of `jax.jit` that donate them, beside what the user donates.
    """

    def __init__(self, fun: StepFunction, state: Sequence[int], options: JitOptions) -> None:
        self._step = name_of(fun)
        self._parameters = positional_names(fun)
        self.state = tuple(state)
        self._count = max(state) + 1  # of the positional arguments up to the last state
        if len(state) > 1:
            self.names = [argument_name(self._parameters, i) for i in state]
        else:
            self.names = ["state"]

        static = _select(self._parameters, options, "static_argnums", "static_argnames")
        self.static = static.positions
        self._static_names = static.names
        if self.static & set(state):
            raise ValueError("The state can't be static. Pass what is static as another argument.")

        donated = _select(self._parameters, options, "donate_argnums", "donate_argnames")
        self.donated: JitOptions = {"donate_argnums": sorted({*state, *donated.positions})}
        donated_names = _listed(options.get("donate_argnames"))
        if donated_names:
            self.donated["donate_argnames"] = donated_names

    @property
    def static_options(self) -> JitOptions:
        """The options of `jax.jit` that give the static arguments."""
        return {
            "static_argnums": sorted(self.static),
            "static_argnames": sorted(self._static_names),
        }

    def split(self, args: Args, kwargs: Kwargs) -> tuple[Args, Args, Kwargs]:
        """The state arguments, and all the arguments with `None` in place of those."""
        if args and self.state == (0,):
            return args[:1], (None, *args[1:]), kwargs
        if len(args) < self._count:
            missing = self._parameters[len(args) : self._count]
            if len(args) + len(missing) < self._count or not kwargs.keys() >= set(missing):
                raise TypeError(
                    f"Step {self._step} takes its state as argument {self._count - 1}, counting "
                    f"from 0, but got {len(args)} positional arguments."
                )
            kwargs = dict(kwargs)
            args = (*args, *map(kwargs.pop, missing))
        states, others = [], list(args)
        for i in self.state:
            states.append(args[i])
            others[i] = None
        return tuple(states), tuple(others), kwargs

    def join(self, states: Iterable[PyTree], args: Args) -> Args:
        """The inverse of `split`."""
        joined = list(args)
        for i, state in zip(self.state, states, strict=True):
            joined[i] = state
        return tuple(joined)

    def map_traced(
        self, fun: Callable[[PyTree, str], PyTree], args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        """The arguments with `fun(argument, name)` for each one that isn't static."""
        static = {i % max(len(args), 1) if i < 0 else i for i in self.static}
        return (
            tuple(x if i in static else fun(x, f"args[{i}]") for i, x in enumerate(args)),
            {
                key: x if key in self._static_names else fun(x, f"kwargs[{key!r}]")
                for key, x in kwargs.items()
            },
        )

    def pad_static(self, args: Args) -> Args:
        """`args`, which leave out the static arguments, with `OMITTED` in their positions."""
        padded = list(args)
        for i in sorted(i for i in self.static if i >= 0):
            if i < len(padded):
                padded.insert(i, OMITTED)
        return tuple(padded)

    def split_in_shardings(self, shardings: PyTree) -> tuple[list[PyTree], PyTree]:
        """The `in_shardings` of each state argument, and the option with those left open."""
        if not isinstance(shardings, list | tuple):
            return [shardings] * len(self.state), shardings
        # JAX leaves the static arguments out of this list.
        places = [i - len(self.static.intersection(range(i))) for i in self.state]
        if len(shardings) <= max(places):
            raise ValueError(
                f"in_shardings has {len(shardings)} items, but the state is at position "
                f"{max(places)}. Give one for each argument that isn't static."
            )
        rest = tuple(None if i in places else x for i, x in enumerate(shardings))
        return [shardings[i] for i in places], rest


@dataclasses.dataclass(frozen=True)
class _Selection:
    """Some arguments, each by its position and by its name wherever it has both."""

    positions: set[int]
    names: set[str]


def _select(
    parameters: Sequence[str], options: JitOptions, by_position: str, by_name: str
) -> _Selection:
    """The arguments that either of a pair of options gives."""
    positions = set(_listed(options.get(by_position)))
    names = set(_listed(options.get(by_name)))
    for i, name in enumerate(parameters):
        if i in positions or name in names:
            positions.add(i)
            names.add(name)
    return _Selection(positions, names)


def _listed(option: Any) -> list[Any]:
    if option is None:
        return []
    if isinstance(option, int | str):
        return [option]
    return list(option)
