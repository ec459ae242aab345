"""How a container of arrays shows itself: as one line of text, and as a table in a notebook."""

import dataclasses
import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.tree_util import keystr

from stateops._core.arrays import describe, is_deleted, nbytes
from stateops._core.placement import in_host_memory
from stateops._core.tracing import is_known
from stateops._core.types import PyTree, Shaped

# Readable on white and on black. Text takes the notebook's own colour.
BLUE, GREEN, AMBER, RED, GREY = "#3d8bd9", "#3a9a5c", "#c98a12", "#d1453b", "#888888"
# These classes keep a notebook from typesetting a name that has dollar signs in it.
VERBATIM = "tex2jax_ignore mathjax_ignore"

# The most items to list.
_IN_A_LINE = 6
_IN_A_FACT = 8
_IN_A_TABLE = 24
_BAR_PIXELS = 240
_BYTE_UNITS = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
_MOST_COUNTS = 4096  # the most elements to fetch from a device


class Displayed:
    """Gives a class with a `_summary` its `repr` and its view in a notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> "Summary":
        raise NotImplementedError


class Gauge(NamedTuple):
    """How full something is."""

    name: str
    held: int
    capacity: int
    dropped: int = 0
    pages: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Summary:
    """What there is to show of a container. Its leaves may be traced, deleted or not arrays."""

    name: str
    leaves: Sequence[tuple[str, object]]
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    gauges: Sequence[Gauge] = ()
    inline: int | None = None  # how many of the leaves `text` names, if the facts cover the rest

    def text(self) -> str:
        """One line, so that it reads well inside another `repr`."""
        leaves = [f"{path}: {_type(x)}" for path, x in self.leaves[: self.inline]]
        contents = ", ".join([*self._facts(), *_first(leaves, _IN_A_LINE)])
        return f"{self.name}({self._with_totals(contents)})"

    def html(self) -> str:
        """A heading, a table of the leaves, and a bar for each gauge."""
        about = html.escape(self._with_totals(", ".join(self._facts(lists=False))))
        leaves = [_leaf_cells(path, x) for path, x in self.leaves[:_IN_A_TABLE]]
        bars = [_gauge_cells(gauge) for gauge in self.gauges[:_IN_A_TABLE]]
        return (
            f'<div class="{VERBATIM}"><div><b>{html.escape(self.name)}</b> {about}</div>'
            f"{_table(leaves, len(leaves))}{_folded(self.leaves[_IN_A_TABLE:])}"
            f"{_table(bars, len(self.gauges))}</div>"
        )

    def _facts(self, lists: bool = True) -> Iterable[str]:
        for name, value in self.facts.items():
            if not isinstance(value, list):
                yield f"{name}={value}"
            elif lists:
                items = _first([str(item) for item in value], _IN_A_FACT)
                yield f"{name}=[{', '.join(items)}]"

    def _with_totals(self, contents: str) -> str:
        return "; ".join(part for part in (contents, self._totals()) if part)

    def _totals(self) -> str:
        """The bytes in all, and where the largest leaf is."""
        arrays = [x for _, x in self.leaves if _has_size(x)]
        if not arrays:
            return ""
        alive = [x for x in arrays if not is_deleted(x)]
        where = _where(max(alive or arrays, key=nbytes))
        if 0 < len(alive) < len(arrays):
            where += f", {len(arrays) - len(alive)} of {len(arrays)} arrays deleted"
        return f"{byte_size(sum(map(nbytes, arrays)))}, {where}"


def named_leaves(
    tree: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> list[tuple[str, PyTree]]:
    """Each leaf, after its path."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    return [(keystr(path, simple=True, separator=".") or "state", x) for path, x in pairs]


def gauges_in(tree: PyTree) -> list[Gauge]:
    """The gauges of the containers within `tree`, each after its container's path."""
    return [
        gauge._replace(name=f"{path}: {gauge.name}")
        for path, x in named_leaves(tree, lambda x: isinstance(x, Displayed))
        if isinstance(x, Displayed)
        for gauge in x._summary().gauges
    ]


def peek(x: object, most: int = _MOST_COUNTS) -> np.ndarray | None:
    """The values of a small integer array, or `None` if they can't be had cheaply."""
    if not isinstance(x, Array | np.ndarray | np.generic) or not is_known(x) or is_deleted(x):
        return None
    if x.size > most or x.dtype.kind not in "iu":
        return None
    try:
        with jax.transfer_guard("allow"):
            return np.array(x)  # a copy: `device_get` would keep a view, which stops donation
    except (RuntimeError, ValueError):
        return None  # The step that made it has failed. That error belongs to the next real use.


def byte_size(count: int) -> str:
    """Such as `1.5 KiB`."""
    for unit, size in _BYTE_UNITS.items():
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def is_array(x: object) -> TypeGuard[Shaped]:
    """Whether `x` has a shape and a dtype. A pytree may hold specs, masks or `None` instead."""
    return isinstance(x, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _first(items: list[str], most: int) -> list[str]:
    if len(items) <= most:
        return items
    return [*items[:most], f"... {len(items) - most:,} more"]


def _has_size(x: object) -> TypeGuard[Shaped]:
    return is_array(x) and not any(map(jax.export.is_symbolic_dim, x.shape))


def _type(x: object) -> str:
    return describe(x) if is_array(x) else repr(x)


def _bytes(x: object) -> str:
    if not _has_size(x):
        return ""
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer) or x.sharding.is_fully_replicated:
        return byte_size(nbytes(x))
    each = nbytes(jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype))
    return f"{byte_size(nbytes(x))} ({byte_size(each)} per device)"


def _where(x: object) -> str:
    if is_deleted(x):
        return "deleted"
    if isinstance(x, jax.core.Tracer):
        return _with_spec("traced", jax.typeof(x).sharding)
    if isinstance(x, jax.ShapeDtypeStruct):
        return _with_spec("abstract", x.sharding)
    if isinstance(x, Array):
        if in_host_memory(x.sharding):
            return f"{_devices(x.sharding)} ({x.sharding.memory_kind})"
        return _devices(x.sharding)
    return "in NumPy" if is_array(x) else ""


def _with_spec(kind: str, sharding: Sharding | None) -> str:
    spec = getattr(sharding, "spec", ())
    return f"{kind}, sharded as {spec}" if any(spec) else kind


def _devices(sharding: Sharding) -> str:
    if sharding.num_devices == 1:
        device: jax.Device = next(iter(sharding.device_set))
        return f"on {device.platform}:{device.id}"
    if sharding.is_fully_replicated:
        return f"on each of {sharding.num_devices} devices"
    if hasattr(sharding, "spec"):
        return f"sharded as {sharding.spec} on {sharding.num_devices} devices"
    return f"sharded on {sharding.num_devices} devices"


def _cell(text: str, style: str = "", markup: str = "") -> str:
    return f'<td style="text-align:left;padding:2px 10px;{style}">{html.escape(text)}{markup}</td>'


def _leaf_cells(path: str, x: object) -> list[str]:
    name = _cell(path, "font-family:monospace")
    return [name, _cell(_type(x)), _cell(_bytes(x)), _cell(_where(x))]


def _bar(gauge: Gauge) -> str:
    width = _BAR_PIXELS * gauge.held // max(gauge.capacity, 1)
    if gauge.held:
        width = max(width, 2)  # never too narrow to see
    colour = RED if gauge.dropped else BLUE
    held = f'<div style="height:10px;width:{width}px;background:{colour}"></div>'
    return f'<div style="width:{_BAR_PIXELS}px;background:{GREY}40">{held}</div>'


def _gauge_cells(gauge: Gauge) -> list[str]:
    cells = [
        _cell(gauge.name),
        _cell("", "vertical-align:middle", _bar(gauge)),
        _cell(f"{gauge.held:,} of {gauge.capacity:,}"),
        _cell(f"{gauge.dropped:,} dropped" if gauge.dropped else "", f"color:{RED}"),
    ]
    if gauge.pages:
        cells.append(_cell(f"pages {', '.join(_first(list(gauge.pages), _IN_A_TABLE))}"))
    return cells


def _folded(leaves: Sequence[tuple[str, object]]) -> str:
    """Leaves that open on a click. They are plain text, a sixth of the size of a table's markup."""
    if not leaves:
        return ""
    rows = [(path, _type(x), _bytes(x), _where(x)) for path, x in leaves]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return f"<details><summary>{len(rows):,} more</summary><pre>{html.escape(text)}</pre></details>"


def _table(rows: list[list[str]], count: int) -> str:
    """A table of `rows`, which are the first of `count`."""
    if count > len(rows):
        blank = _cell("")
        rows = [*rows, [_cell(f"... {count - len(rows):,} more"), blank, blank, blank]]
    if not rows:
        return ""
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table style="border-collapse:collapse;margin:6px 0;color:inherit">{body}</table>'
