"""What `explain_all` found, and how that is shown in a terminal and in a notebook."""

import dataclasses
import html
import textwrap

from stateops._display.summary import GREEN, RED, VERBATIM, byte_size
from stateops._explain.report import Report, bar, html_table, outcome, text_table
from stateops._explain.sources import short_source

_PASSING_LISTED = 8  # in text; the rest are counted


@dataclasses.dataclass(frozen=True)
class ProgramReport:
    """One program: the `report` on a call, how many `calls` it had, and the first one's line."""

    report: Report
    calls: int
    source: str | None

    @property
    def wasted_bytes(self) -> int:
        """What its failing leaves write needlessly, over all its calls."""
        return self.calls * sum(x.extra_bytes for x in self.report.leaves if not x.ok)

    @property
    def cured_bytes(self) -> int:
        """How much of that `in_place_all` would remove."""
        return self.calls * sum(x.cured_bytes for x in self.report.leaves)

    @property
    def is_lower_bound(self) -> bool:
        """Whether those count just one iteration of a loop whose length isn't known."""
        return any(x.per_iteration for x in self.report.leaves if not x.ok)


@dataclasses.dataclass(repr=False)
class Survey:
    """The programs that ran in a block.

    Attributes:
        programs: Those that were judged, by the bytes that they wasted, worst first.
        small: How many others had no large array, or were single operations.
        left_out: For each one that couldn't be intercepted, a sentence that says why.
    """

    programs: tuple[ProgramReport, ...] = ()
    small: int = 0
    left_out: tuple[str, ...] = ()

    @property
    def reports(self) -> tuple[Report, ...]:
        """The report of each of the `programs`."""
        return tuple(program.report for program in self.programs)

    @property
    def ok(self) -> bool:
        """Whether every program passes, and none was left out."""
        return all(self.reports) and not self.left_out

    def __bool__(self) -> bool:
        """As `ok`, so that `assert found` can fail."""
        return self.ok

    def to_dict(self) -> dict[str, object]:
        """All of it as dictionaries, lists, strings and numbers, ready for `json.dumps`."""
        fields = "calls", "source", "wasted_bytes", "cured_bytes", "is_lower_bound"
        programs = [
            {name: getattr(x, name) for name in fields} | x.report.to_dict() for x in self.programs
        ]
        return {
            "ok": self.ok,
            "programs": programs,
            "small": self.small,
            "left_out": list(self.left_out),
        }

    def __repr__(self) -> str:
        failing = [x for x in self.programs if not x.report.ok]
        passing = [x for x in self.programs if x.report.ok]
        passing.sort(key=lambda x: -x.calls)
        parts = [_headline(self)]
        for number, program in enumerate(failing, 1):
            table = textwrap.indent("\n".join(text_table(program.report)), "   ")
            parts.append(f"{number}. {_title(program)}\n   {outcome(program.report)}\n{table}")
        for program in filter(_has_advice, passing):
            table = textwrap.indent("\n".join(text_table(program.report)), "    ")
            parts.append(f"ok  {_title(program)}: {outcome(program.report)}\n{table}")
        passing = [x for x in passing if not _has_advice(x)]
        lines = [f"ok  {_title(x)}: {outcome(x.report)}" for x in passing[:_PASSING_LISTED]]
        if more := passing[_PASSING_LISTED:]:
            lines.append(f"ok  {_count(len(more), 'more program')}")
        parts += ["\n".join(lines), "\n".join(_closing(self))]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        most = max([1, *(x.wasted_bytes for x in self.programs)])
        parts = [f"<p><b>{html.escape(_headline(self))}</b></p>"]
        for number, program in enumerate(self.programs):
            status, colour = ("ok", GREEN) if program.report.ok else ("FAIL", RED)
            summary = (
                f'<b style="color:{colour}">{status}</b> {html.escape(_title(program))}'
                f'<div style="margin:2px 0 0 1.1em">{bar(program.wasted_bytes, most, colour)}</div>'
            )
            is_open = ' open=""' if number == 0 and not program.report.ok else ""
            table = html_table(program.report, outcome(program.report))
            parts.append(
                f'<details{is_open}><summary style="cursor:pointer;display:list-item">{summary}'
                f'</summary><div style="margin:4px 0 10px 1em">{table}</div></details>'
            )
        parts += [f"<p>{html.escape(line)}</p>" for line in _closing(self)]
        return f'<div class="{VERBATIM}">{"".join(parts)}</div>'


def _has_advice(program: ProgramReport) -> bool:
    """Whether it could be faster though it passes, as with Adam on an embedding table."""
    return any(temporary.remedy for temporary in program.report.temporaries)


def _headline(survey: Survey) -> str:
    failing = [x for x in survey.programs if not x.report.ok]
    judged = _count(len(survey.programs), "program")
    if failing:
        text = f"FAILS for {len(failing):,} of {judged}, {_wasted(failing)} wasted in all"
    elif survey.programs:
        text = f"No waste in {judged}"
        if advised := sum(map(_has_advice, survey.programs)):
            text += f", though {advised:,} could be faster"
    else:
        text = "No program with a large array was seen"
    if survey.left_out:
        text += f", but {len(survey.left_out):,} couldn't be judged"
    if survey.small:
        text += f" (and {_count(survey.small, 'small one')})"
    return text + "."


def _title(program: ProgramReport) -> str:
    where = f" at {short_source(program.source)}" if program.source else ""
    waste = f", {_wasted([program])} wasted" if program.wasted_bytes else ""
    return f"{program.report.step}{where}, {_count(program.calls, 'call')}{waste}"


def _closing(survey: Survey) -> list[str]:
    lines = [f"Left out: {text}" for text in survey.left_out]
    failing = [x for x in survey.programs if not x.report.ok]
    if cured := [x for x in failing if x.cured_bytes]:
        amount = sum(x.cured_bytes for x in cured)
        total = sum(x.wasted_bytes for x in failing)
        share = "all" if amount == total else byte_size(amount)
        names = ", ".join(dict.fromkeys(x.report.step for x in cured))
        lines.append(f"stateops.in_place_all would cure {share} of this waste, in {names}.")
    elif failing:
        lines.append("stateops.in_place_all would cure none of this waste.")
    if any(not x.ok and x.verdict == "not donated" for y in failing for x in y.report.leaves):
        lines.append("It donates nothing. Once that state is donated, it may cure more.")
    return lines


def _wasted(programs: list[ProgramReport]) -> str:
    bound = "at least " if any(x.is_lower_bound for x in programs) else ""
    return bound + byte_size(sum(x.wasted_bytes for x in programs))


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
