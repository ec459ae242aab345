"""The type aliases and type variables of the public API."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax.typing import ArrayLike

# Python's types can't describe a pytree. `Tree` says that a result has its argument's structure.
PyTree: TypeAlias = Any
Tree = TypeVar("Tree")

# An array, a number, or nested lists of them.
ArrayInput: TypeAlias = ArrayLike | Sequence["ArrayInput"]
# An argument of which only the shape, dtype and sharding are read.
ArraySpec: TypeAlias = ArrayInput | jax.ShapeDtypeStruct
