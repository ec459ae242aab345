"""The report, and how it is shown in a terminal and in a notebook."""

import dataclasses
import html
import re
import sys
import textwrap
from typing import Any, NamedTuple

from stateops._display.summary import AMBER, GREEN, GREY, RED, VERBATIM, byte_size
from stateops._explain.findings import Leaf, Temporary

_HEALTHY = ("in place", "unchanged")
_LISTED = 4  # like rows beyond this many are summed up
_HEADINGS = ("verdict", "size", "extra per call", "source", "leaf")
_TEMPORARIES = "Large temporaries, which fail nothing:"
_COLOURS = {"FAIL": RED, "note": AMBER, "ok": GREEN, "": GREY}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. It prints as a table, and shows as one in a notebook.

    Attributes:
        step: The name of the step.
        leaves: For each leaf of the state in order, and then each faulty buffer that the step makes
            itself: `path`, `nbytes`, `verdict`, `ok`, `extra_bytes`, `in_loop`, `source`, `remedy`.
        temporaries: Large temporaries that no verdict counts, largest first: `path`, `operation`,
            `nbytes`, `in_loop`, `source` and `remedy`.

    Examples:
        >>> report = so.explain(lambda x: (x.at[0].set(1), None), jnp.zeros((4096, 128)))
        >>> report.ok, report.leaves[0].verdict
        (True, 'in place')
    """

    step: str
    leaves: tuple[Leaf, ...]
    temporaries: tuple[Temporary, ...]

    @property
    def ok(self) -> bool:
        """Whether no leaf fails."""
        return all(leaf.ok for leaf in self.leaves)

    def __bool__(self) -> bool:
        """As `ok`, so that `assert explain(...)` can fail."""
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as dictionaries, lists, strings and numbers, ready for `json.dumps`."""
        return {
            "step": self.step,
            "ok": self.ok,
            "leaves": [dataclasses.asdict(leaf) for leaf in self.leaves],
            "temporaries": [dataclasses.asdict(temporary) for temporary in self.temporaries],
        }

    def __repr__(self) -> str:
        leaves, temporaries = _leaf_rows(self.leaves), _temporary_rows(self.temporaries)
        heading = ("", *_HEADINGS)
        table = [heading, *(row.cells for row in leaves + temporaries)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]

        def line(cells: tuple[str, ...]) -> str:
            columns = zip(cells, "<<><<<", widths, strict=True)
            return "  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip()

        lines = [_headline(self), *([line(heading)] if leaves else [])]
        for row in leaves + temporaries:
            lines += [_TEMPORARIES] * (row is next(iter(temporaries), None)) + [line(row.cells)]
            if row.remedy:
                indent = " " * (widths[0] + 4)
                lines += textwrap.wrap(
                    row.remedy, 96, initial_indent=indent, subsequent_indent=indent
                )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        leaves, temporaries = _leaf_rows(self.leaves), _temporary_rows(self.temporaries)
        most = max([1, *(max(row.nbytes, row.extra_bytes) for row in leaves + temporaries)])

        def cell(text: str, more: str = "", style: str = "", span: int = 1) -> str:
            style = f"text-align:left;vertical-align:top;padding:2px 10px;{style}"
            return f'<td colspan="{span}" style="{style}">{html.escape(text)}{more}</td>'

        def bar(nbytes: int, colour: str) -> str:
            width = max(2, round(120 * nbytes / most)) if nbytes else 0
            return f'<div style="height:5px;width:{width}px;background:{colour}"></div>'

        def lines(row: _Row) -> list[str]:
            status, verdict, size, extra, source, path = row.cells
            colour = _COLOURS[status]
            cells = [
                cell(status, style=f"color:{colour};font-weight:bold"),
                cell(verdict),
                cell(size, bar(row.nbytes, _COLOURS[""])),
                cell(extra, bar(row.extra_bytes, colour)),
                *(cell(text, style="font-family:monospace") for text in (source, path)),
            ]
            remedy = cell("") + cell(row.remedy, style="opacity:.75;max-width:48em", span=5)
            return ["".join(cells), *([remedy] if row.remedy else [])]

        rows = [
            cell(_headline(self), style="font-weight:bold", span=6),
            "".join(cell(x, style="border-bottom:1px solid #888") for x in ("", *_HEADINGS)),
            *(line for row in leaves for line in lines(row)),
            *([cell(_TEMPORARIES, style="font-weight:bold", span=6)] if temporaries else []),
            *(line for row in temporaries for line in lines(row)),
        ]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f'<table class="{VERBATIM}" style="border-collapse:collapse">{body}</table>'


class _Row(NamedTuple):
    status: str
    path: str
    nbytes: int
    verdict: str
    extra_bytes: int
    in_loop: bool
    source: str | None = None
    remedy: str = ""

    @property
    def cells(self) -> tuple[str, ...]:
        extra = (
            byte_size(self.extra_bytes) + " in a loop" * self.in_loop if self.extra_bytes else ""
        )
        size = byte_size(self.nbytes) if self.status else ""
        return self.status, self.verdict, size, extra, short_source(self.source or ""), self.path


def _headline(report: Report) -> str:
    total = f"{_leaves(len(report.leaves))} ({byte_size(sum(x.nbytes for x in report.leaves))})"
    if failed := [leaf for leaf in report.leaves if not leaf.ok]:
        extra = sum(leaf.extra_bytes for leaf in failed)
        cost = f", {byte_size(extra)} extra per call" if extra else ""
        return f"{report.step}: FAILS for {len(failed):,} of {total}{cost}"
    if noted := sum(leaf.verdict not in _HEALTHY for leaf in report.leaves):
        return f"{report.step}: passes, with a note on {noted:,} of {total}"
    return f"{report.step}: in place, {total}"


def _leaf_rows(leaves: tuple[Leaf, ...]) -> list[_Row]:
    """Worst first, with the leaves of one cause together and its remedy after them."""
    groups: dict[Any, list[_Row]] = {}
    for x in sorted(leaves, key=lambda x: (x.ok, x.remedy is None, -x.extra_bytes, -x.nbytes)):
        status = "ok" if x.verdict in _HEALTHY else "note" if x.ok else "FAIL"
        row = _Row(status, x.path, x.nbytes, x.verdict, x.extra_bytes, x.in_loop, x.source)
        groups.setdefault((status, x.verdict, x.remedy), []).append(row)
    rows: list[_Row] = []
    for (status, _, remedy), group in groups.items():
        listed = {"FAIL": 2 * _LISTED, "note": _LISTED // 2, "ok": 0}[status]
        *first, last = _summed(group, listed if len(group) > _LISTED else _LISTED, "leaves")
        is_said = any(remedy and remedy in row.remedy for row in rows)
        rows += [*first, last._replace(remedy="" if is_said else remedy or "")]
    return rows


def _temporary_rows(temporaries: tuple[Temporary, ...]) -> list[_Row]:
    rows: list[_Row] = []
    for x in temporaries:
        remedy = "" if any(row.remedy == x.remedy for row in rows) else x.remedy or ""
        path = x.path or "(not state)"
        rows.append(_Row("", path, 0, x.operation, x.nbytes, x.in_loop, x.source, remedy))
    rows.sort(key=lambda row: not row.remedy)  # so that no remedy is summed up
    return _summed(rows, _LISTED, "temporaries")


def _summed(rows: list[_Row], listed: int, noun: str) -> list[_Row]:
    rest = rows[listed:]
    if len(rest) < 2:
        return rows
    total = _Row(
        rest[0].status,
        f"{len(rest):,} {'more ' if listed else ''}{noun}",
        sum(row.nbytes for row in rest),
        rest[0].verdict if len({row.verdict for row in rest}) == 1 else "",
        sum(row.extra_bytes for row in rest),
        all(row.in_loop for row in rest),
    )
    return [*rows[:listed], total]


def _leaves(count: int) -> str:
    return "1 leaf" if count == 1 else f"{count:,} leaves"


def short_source(source: str) -> str:
    """`file:line` without its folders. A notebook's cell goes by its number, as in a traceback."""
    file, colon, line = source.rpartition(":")
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return (cell[1] if cell else re.split(r"[\\/]", file)[-1]) + colon + line
