"""Which positions of its sequence a slot holds. With a window, it forgets the oldest.

Position `p` has row `p % capacity` of a dense slot, and that column of every view, bias and mask.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from stateops._core.checks import Indices, Violation
from stateops._core.indices import MAX_INDEX, static_size


class Held(NamedTuple):
    """The positions from `first` to `stop`. Without a window `first` is `None`, and means 0."""

    first: Array | None
    stop: Array

    def map(self, fun: Callable[[Array], Array]) -> "Held":
        return Held(None if self.first is None else fun(self.first), fun(self.stop))

    def truncated(self, stop: Array) -> "Held":
        return Held(None if self.first is None else jnp.minimum(self.first, stop), stop)

    def needed(self, window: int) -> Array:
        """The first of them that a later query can see."""
        return jnp.maximum(0 if self.first is None else self.first, self.stop - (window - 1))

    def space(self, capacity: int, window: int | None) -> Array:
        """How many more rows fit."""
        if window is None:
            return capacity - self.stop
        longest = MAX_INDEX - capacity  # so that every position in `by_column` is an int32
        return jnp.minimum(capacity - (self.stop - self.needed(window)), longest - self.stop)

    def by_column(self, capacity: int) -> Array:
        """The position of each of `capacity` columns, which is held if it is below `stop`."""
        columns = jnp.arange(capacity, dtype=np.int32)
        if self.first is None:
            return columns
        return self.first[..., None] + (columns - self.first[..., None]) % capacity


def read_window(window: int, capacity: int) -> int:
    """The `window` of a `create`."""
    window = static_size(window, "window", 1)
    if window > capacity:
        raise ValueError(
            f"window is {window}, but a slot has a capacity of {capacity} rows. For calls of up to "
            f"T tokens, give it {window - 1} + T."
        )
    return window


def overflows(
    xp: ModuleType, capacity: int, window: int, n: Indices, space: Indices
) -> Iterator[Violation]:
    """The rule that `n` rows fit in the `space` of a slot with a window."""
    yield Violation(
        n > space,
        f"Slot {{i}} has room for {{space}} rows in this call, and not for {{n}}. With a window of "
        f"{window} and a capacity of {capacity}, a call takes up to {capacity - window + 1}, and "
        "none while the slot has dropped rows. Split the call, raise the capacity, truncate the "
        'slot, or pass mode="drop" to count such rows in `dropped`.',
        {"space": space, "n": n},
    )


def forgets(
    xp: ModuleType, forgotten: Indices, totals: Indices, window: Indices, n: Indices
) -> Iterator[Violation]:
    """The rule that the last `n` of `totals` queries need no forgotten row."""
    oldest = xp.maximum(totals - n - xp.minimum(window - 1, totals), 0)
    yield Violation(
        (n > 0) & (oldest < forgotten),
        "A query of slot {i} needs the row at position {oldest}, but the slot has forgotten its "
        "first {forgotten}. After so deep a truncate, reset the slot and append its rows again.",
        {"oldest": oldest, "forgotten": forgotten},
    )
