"""How a container of arrays shows itself: as one line of text, and as a table in a notebook."""

import contextlib
import dataclasses
import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import keystr

from stateops._core.arrays import describe, is_deleted, nbytes
from stateops._core.placement import in_host_memory
from stateops._core.tracing import is_known

# Readable on white and on black. Text takes the notebook's own colour.
BLUE, GREEN, AMBER, RED, GREY = "#3d8bd9", "#3a9a5c", "#c98a12", "#d1453b", "#888888"
# These classes keep a notebook from typesetting a name that has dollar signs in it.
VERBATIM = "tex2jax_ignore mathjax_ignore"

_IN_A_LINE, _IN_A_TABLE = 6, 24  # the most items to list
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
    leaves: Sequence[tuple[str, Any]]
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    gauges: Sequence[Gauge] = ()
    inline: int | None = None  # how many of the leaves `text` names, if the facts cover the rest

    def text(self) -> str:
        """One line, so that it reads well inside another `repr`."""
        leaves = _first(
            [f"{path}: {_type(x)}" for path, x in self.leaves[: self.inline]], _IN_A_LINE
        )
        parts = ", ".join([*self._facts(), *leaves]), self._totals()
        return f"{self.name}({'; '.join(filter(None, parts))})"

    def html(self) -> str:
        """A heading, a table of the leaves, and a bar for each gauge."""
        leaves = [
            [_cell(path, "font-family:monospace"), *map(_cell, (_type(x), _bytes(x), _where(x)))]
            for path, x in self.leaves[:_IN_A_TABLE]
        ]
        facts = ", ".join(self._facts(lists=False))
        about = html.escape("; ".join(filter(None, (facts, self._totals()))))
        return (
            f'<div class="{VERBATIM}"><div><b>{html.escape(self.name)}</b> {about}</div>'
            f"{_table(leaves, len(leaves))}{_folded(self.leaves[_IN_A_TABLE:])}"
            f"{_table(list(map(_bar, self.gauges[:_IN_A_TABLE])), len(self.gauges))}</div>"
        )

    def _facts(self, lists: bool = True) -> Iterable[str]:
        for name, value in self.facts.items():
            if not isinstance(value, list):
                yield f"{name}={value}"
            elif lists:
                yield f"{name}=[{', '.join(_first(list(map(str, value)), _IN_A_LINE + 2))}]"

    def _totals(self) -> str:
        """The bytes in all, and where the largest leaf is."""
        arrays = [x for _, x in self.leaves if _has_size(x)]
        if not arrays:
            return ""
        alive, total = [x for x in arrays if not is_deleted(x)], sum(map(nbytes, arrays))
        where = _where(max(alive or arrays, key=nbytes))
        if 0 < len(alive) < len(arrays):
            where += f", {len(arrays) - len(alive)} of {len(arrays)} arrays deleted"
        return f"{byte_size(total)}, {where}"


def named_leaves(tree: Any, is_leaf: Any = None) -> list[tuple[str, Any]]:
    """Each leaf, after its path."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    return [(keystr(path, simple=True, separator=".") or "state", x) for path, x in pairs]


def gauges_in(tree: Any) -> list[Gauge]:
    """The gauges of the containers within `tree`, each after its container's path."""
    return [
        gauge._replace(name=f"{path}: {gauge.name}")
        for path, x in named_leaves(tree, lambda x: isinstance(x, Displayed))
        if isinstance(x, Displayed)
        for gauge in x._summary().gauges
    ]


def peek(x: Any, most: int = _MOST_COUNTS) -> np.ndarray | None:
    """The values of a small integer array, or `None` if they can't be had cheaply."""
    readable = isinstance(x, Array | np.ndarray | np.generic) and is_known(x) and not is_deleted(x)
    if readable and x.size <= most and x.dtype.kind in "iu":
        # The step that made it may have failed. That error belongs to the next real use.
        with contextlib.suppress(RuntimeError, ValueError), jax.transfer_guard("allow"):
            return np.array(x)  # a copy: `device_get` would keep a view, which stops donation
    return None


def byte_size(count: int) -> str:
    """Such as `1.5 KiB`."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def is_array(x: Any) -> bool:
    """Whether `x` has a shape and a dtype. A pytree may hold specs, masks or `None` instead."""
    return isinstance(x, Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _first(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"... {len(items) - most:,} more"]


def _has_size(x: Any) -> bool:
    return is_array(x) and not any(map(jax.export.is_symbolic_dim, x.shape))


def _type(x: Any) -> str:
    return describe(x) if is_array(x) else repr(x)


def _bytes(x: Any) -> str:
    if not _has_size(x):
        return ""
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer) or x.sharding.is_fully_replicated:
        return byte_size(nbytes(x))
    each = nbytes(jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype))
    return f"{byte_size(nbytes(x))} ({byte_size(each)} per device)"


def _where(x: Any) -> str:
    if is_deleted(x):
        return "deleted"
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        kind, typed = (
            ("traced", jax.typeof(x)) if isinstance(x, jax.core.Tracer) else ("abstract", x)
        )
        spec = getattr(typed.sharding, "spec", ())
        return f"{kind}, sharded as {spec}" if any(spec) else kind
    if not isinstance(x, Array):
        return "in NumPy" if is_array(x) else ""
    sharding = x.sharding
    memory = f" ({sharding.memory_kind})" if in_host_memory(sharding) else ""
    if sharding.num_devices == 1:
        device: Any = next(iter(sharding.device_set))
        return f"on {device.platform}:{device.id}{memory}"
    if sharding.is_fully_replicated:
        return f"on each of {sharding.num_devices} devices{memory}"
    how = f"sharded as {sharding.spec}" if hasattr(sharding, "spec") else "sharded"
    return f"{how} on {sharding.num_devices} devices{memory}"


def _cell(text: str, style: str = "", markup: str = "") -> str:
    return f'<td style="text-align:left;padding:2px 10px;{style}">{html.escape(text)}{markup}</td>'


def _bar(gauge: Gauge) -> list[str]:
    width = max(2, 240 * gauge.held // max(gauge.capacity, 1)) if gauge.held else 0
    held = f'<div style="height:10px;width:{width}px;background:{RED if gauge.dropped else BLUE}">'
    bar = f'<div style="width:240px;background:{GREY}40">{held}</div></div>'
    cells = [
        _cell(gauge.name),
        _cell("", "vertical-align:middle", bar),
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
    if count > len(rows):
        rows = [*rows, [_cell(f"... {count - len(rows):,} more"), *[_cell("")] * 3]]
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    style = "border-collapse:collapse;margin:6px 0;color:inherit"
    return f'<table style="{style}">{body}</table>' if rows else ""
