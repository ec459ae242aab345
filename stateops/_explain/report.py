"""The report, and how it is shown in a terminal and in a notebook."""

import dataclasses
import html
import itertools
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stateops._display.summary import AMBER, GREEN, GREY, RED, VERBATIM, byte_size
from stateops._explain.findings import Leaf, Temporary
from stateops._explain.sources import in_package, short_source

_HEALTHY = ("in place", "unchanged")
_LISTED = 4  # like rows beyond this many are summed up
_LISTED_OF_MANY = {"FAIL": 8, "note": 2, "ok": 0}
_WIDTH, _BAR = 96, 120  # of a remedy in characters, and of the longest bar in pixels
_HEADINGS = ("verdict", "size", "extra per call", "source", "leaf")
_TEMPORARIES = "Large temporaries, which fail nothing:"
_COLOURS = {"FAIL": RED, "note": AMBER, "ok": GREEN, "": GREY}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. It prints as a table, and shows as one in a notebook.

    Attributes:
        step: The name of the step.
        leaves: For each leaf of the state in order, and then the buffers that its loops carry:
            `path`, `nbytes`, `verdict`, `ok`, `extra_bytes`, `in_loop`, `per_iteration`, `source`,
            `library`, `remedy` and `cured_bytes`.
        temporaries: Large temporaries that no verdict counts, largest first: `path`, `operation`,
            `nbytes`, `in_loop`, `per_iteration`, `source`, `library` and `remedy`.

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

    def to_dict(self) -> dict[str, object]:
        """The report as dictionaries, lists, strings and numbers, ready for `json.dumps`."""
        return {
            "step": self.step,
            "ok": self.ok,
            "leaves": list(map(_plain, self.leaves)),
            "temporaries": list(map(_plain, self.temporaries)),
        }

    def __repr__(self) -> str:
        return "\n".join([f"{self.step}: {outcome(self)}", *text_table(self)])

    def _repr_html_(self) -> str:
        return html_table(self, f"{self.step}: {outcome(self)}")


def _plain(record: Leaf | Temporary) -> dict[str, object]:
    return dataclasses.asdict(record) | {"library": list(record.library)}


def outcome(report: Report) -> str:
    """The report in a few words."""
    if not report.leaves:
        return "passes, with no state, and no waste in a loop"
    total = f"{_leaves(len(report.leaves))} ({byte_size(sum(x.nbytes for x in report.leaves))})"
    if failed := [leaf for leaf in report.leaves if not leaf.ok]:
        extra = sum(leaf.extra_bytes for leaf in failed)
        bound = "at least " if any(leaf.per_iteration for leaf in failed) else ""
        cost = f", {bound}{byte_size(extra)} extra per call" if extra else ""
        return f"FAILS for {len(failed):,} of {total}{cost}"
    if noted := sum(leaf.verdict not in _HEALTHY for leaf in report.leaves):
        return f"passes, with a note on {noted:,} of {total}"
    return f"in place, {total}"


def text_table(report: Report) -> list[str]:
    """The lines below the headline."""
    leaves, temporaries = _leaf_rows(report.leaves), _temporary_rows(report)
    heading = ("", *_HEADINGS)
    table = [heading, *(row.cells for row in leaves + temporaries)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    indent = " " * (widths[0] + 4)

    def line(cells: tuple[str, ...]) -> str:
        columns = zip(cells, "<<><<<", widths, strict=True)
        return "  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip()

    def lines(rows: list[_Row]) -> Iterator[str]:
        for row in rows:
            yield line(row.cells)
            for text in (row.library, row.remedy):
                wrapped = textwrap.wrap(text, _WIDTH - len(indent), break_on_hyphens=False)
                yield from (indent + part for part in wrapped)

    text = [line(heading), *lines(leaves)] if leaves else []
    return [*text, _TEMPORARIES, *lines(temporaries)] if temporaries else text


def html_table(report: Report, headline: str = "") -> str:
    """The same table, with a bar for each count of bytes."""
    leaves, temporaries = _leaf_rows(report.leaves), _temporary_rows(report)
    most = max([1, *(max(row.nbytes, row.extra_bytes) for row in leaves + temporaries)])

    def lines(row: _Row) -> Iterator[str]:
        status, verdict, size, extra, source, path = row.cells
        colour = _COLOURS[status]
        cells = [
            _cell(status, style=f"color:{colour};font-weight:bold"),
            _cell(verdict),
            _cell(size, bar(row.nbytes, most, GREY), "white-space:nowrap"),
            _cell(extra, bar(row.extra_bytes, most, colour), "white-space:nowrap"),
            *(_cell(text, style="font-family:monospace") for text in (source, path)),
        ]
        yield "".join(cells)
        if row.library:
            yield _cell("") + _cell(row.library, style="font-family:monospace", span=5)
        if row.remedy:
            yield _cell("") + _cell(row.remedy, style="opacity:.75;max-width:48em", span=5)

    rows = [_cell(headline, style="font-weight:bold", span=6)] if headline else []
    if leaves:
        underlined = "border-bottom:1px solid #888"
        rows.append("".join(_cell(x, style=underlined) for x in ("", *_HEADINGS)))
    rows += [line for row in leaves for line in lines(row)]
    if temporaries:
        rows.append(_cell(_TEMPORARIES, style="font-weight:bold", span=6))
    rows += [line for row in temporaries for line in lines(row)]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="{VERBATIM}" style="border-collapse:collapse">{body}</table>'


def bar(nbytes: int, most: int, colour: str) -> str:
    """A bar that is `_BAR` pixels long for `most` bytes."""
    width = max(2, round(_BAR * nbytes / most)) if nbytes else 0
    return f'<div style="height:5px;width:{width}px;background:{colour}"></div>'


def _cell(text: str, more: str = "", style: str = "", span: int = 1) -> str:
    style = f"text-align:left;vertical-align:top;padding:2px 10px;{style}"
    return f'<td colspan="{span}" style="{style}">{html.escape(text)}{more}</td>'


class _Row(NamedTuple):
    status: str
    path: str
    nbytes: int
    verdict: str
    extra_bytes: int
    when: str  # what follows the extra bytes
    source: str | None = None
    library: str = ""
    remedy: str = ""

    @property
    def cells(self) -> tuple[str, ...]:
        extra = byte_size(self.extra_bytes) + self.when if self.extra_bytes else ""
        size = byte_size(self.nbytes) if self.status else ""
        return self.status, self.verdict, size, extra, short_source(self.source or ""), self.path


def _status(leaf: Leaf) -> str:
    if not leaf.ok:
        return "FAIL"
    return "ok" if leaf.verdict in _HEALTHY else "note"


def _when(record: Leaf | Temporary) -> str:
    if record.per_iteration:
        return " * iterations"
    return " in a loop" if record.in_loop else ""


def _library(record: Leaf | Temporary) -> str:
    return "in " + " > ".join(map(in_package, record.library)) if record.library else ""


def _leaf_rows(leaves: tuple[Leaf, ...]) -> list[_Row]:
    """Worst first, with the leaves of one cause together and its remedy after them."""
    groups: dict[tuple[str, str, str], list[_Row]] = {}
    for x in sorted(leaves, key=lambda x: (x.ok, x.remedy is None, -x.extra_bytes, -x.nbytes)):
        status = _status(x)
        row = _Row(status, x.path, x.nbytes, x.verdict, x.extra_bytes, _when(x), x.source)
        group = groups.setdefault((status, x.verdict, x.remedy or ""), [])
        group.append(row._replace(library=_library(x)))
    rows: list[_Row] = []
    for (status, _, remedy), group in groups.items():
        listed = _LISTED_OF_MANY[status] if len(group) > _LISTED else _LISTED
        *first, last = _summed(group, listed, "leaves")
        is_said = status != "FAIL" and any(remedy in row.remedy for row in rows)
        rows += [*first, last._replace(remedy="" if is_said else remedy)]
    return _without_repeated_lines(rows)


def _without_repeated_lines(rows: list[_Row]) -> list[_Row]:
    """Gives a library's line once, after the last of the rows that share it."""
    for i, (row, later) in enumerate(itertools.pairwise(rows)):
        if row.library == later.library and not row.remedy:
            rows[i] = row._replace(library="")
    return rows


def _temporary_rows(report: Report) -> list[_Row]:
    rows: list[_Row] = []
    said = {leaf.remedy for leaf in report.leaves if leaf.remedy}
    for x in report.temporaries:
        remedy = x.remedy or ""
        if any(remedy in text for text in said):
            remedy = ""
        said.add(remedy)
        row = _Row("", x.path or "(not state)", 0, x.operation, x.nbytes, _when(x), x.source)
        rows.append(row._replace(library=_library(x) if remedy else "", remedy=remedy))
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
        _shared(row.verdict for row in rest),
        sum(row.extra_bytes for row in rest),
        _shared(row.when for row in rest),
    )
    return [*rows[:listed], total]


def _shared(texts: Iterable[str]) -> str:
    first, *others = set(texts)
    return "" if others else first


def _leaves(count: int) -> str:
    return "1 leaf" if count == 1 else f"{count:,} leaves"
