"""An order of items, in which moving one and comparing two both take constant time."""

from collections.abc import Iterator
from typing import Generic, Self, TypeVar

_GAP = 1 << 64  # between the positions of neighbours, when they are numbered afresh
_STEP = 1 << 32  # at most this much of a gap goes to one item, so a run of them fits in it


class Scheduled:
    """An item of a `Schedule`. Of two items, the earlier has the smaller `position`."""

    __slots__ = ("following", "position", "preceding")

    def __init__(self) -> None:
        self.position = 0
        self.preceding: Self | None = None
        self.following: Self | None = None


Item = TypeVar("Item", bound=Scheduled)


class Schedule(Generic[Item]):
    """A linked list, which always ends with the item `last`."""

    def __init__(self, last: Item) -> None:
        self._last = last
        self._first = last

    def __iter__(self) -> Iterator[Item]:
        item: Item | None = self._first
        while item is not None:
            yield item
            item = item.following

    def insert(self, item: Item, before: Item) -> None:
        """Puts `item` just in front of `before`."""
        preceding = before.preceding
        item.preceding, item.following = preceding, before
        before.preceding = item
        if preceding is None:
            self._first = item
            start = before.position - _GAP
        else:
            preceding.following = item
            start = preceding.position
        if before is self._last:
            item.position = start + _GAP
            before.position = item.position + _GAP
        elif before.position - start > 1:
            item.position = start + min((before.position - start) // 2, _STEP)
        else:
            for number, other in enumerate(self):
                other.position = number * _GAP

    def remove(self, item: Item) -> None:
        """Takes out `item`, which isn't the last."""
        preceding, following = item.preceding, item.following
        assert following is not None
        following.preceding = preceding
        if preceding is None:
            self._first = following
        else:
            preceding.following = following
