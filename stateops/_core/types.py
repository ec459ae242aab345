"""The type aliases, protocols and type variables that the whole package shares.

JAX's own names need no alias: `Jaxpr`, `ClosedJaxpr`, `JaxprEqn`, `Var`, `Literal` and `Primitive`
are in `jax.extend.core`, `AbstractValue`, `ShapedArray` and `Atom` in `jax.core`, and `PyTreeDef`
in `jax.tree_util`. The dtype of an array is `np.dtype`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

# Python's types can't describe a pytree. `Tree` says that a result has its argument's structure.
PyTree: TypeAlias = Any
Tree = TypeVar("Tree")
# The way from the root of a pytree to one of its nodes.
KeyPath: TypeAlias = tuple[Hashable, ...]

# The arguments and the result of a function that is wrapped.
Args = ParamSpec("Args")
Result = TypeVar("Result")

# An array, a number, or nested lists of them.
ArrayInput: TypeAlias = ArrayLike | Sequence["ArrayInput"]
# An argument of which only the shape, dtype and sharding are read.
ArraySpec: TypeAlias = ArrayInput | jax.ShapeDtypeStruct

Shape: TypeAlias = tuple[int, ...]
# The parameters of a primitive. Each name has a type of its own.
Params: TypeAlias = dict[str, Any]


class Typed(Protocol):
    """Anything with the type of an array: a shape and a dtype."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class Shaped(Typed, Protocol):
    """An array of JAX or NumPy, an abstract value or a `ShapeDtypeStruct`."""

    @property
    def ndim(self) -> int: ...
