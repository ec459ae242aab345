"""Comparing the report of `explain` with the label of a third-party step."""

from third_party.case import EVERY, LOCAL, Case

import stateops as so

LABELLED_BYTES = 256 << 10  # the labels say nothing of smaller leaves
# XLA copies these optimisers' moments, which it rewrites whole anyway. Only `strict` fails that.
STRICT = ("optax_lion", "optax_multi_steps")


def mistake(case: Case, report: so.Report) -> str | None:
    """What is wrong with a report on `case`: a missed fault, a false alarm, or no line or fix."""
    large = [x for x in report.leaves if x.nbytes >= LABELLED_BYTES]
    failed = [x for x in large if not x.ok]
    if case.faulty == LOCAL:
        expected = [x for x in large if x.path.startswith("<loop carry")]
    else:
        expected = [x for x in large if any(label in x.path for label in case.faulty)]
    missing = [label for label in case.faulty if not any(label in x.path for x in expected)]
    if any(x.verdict == "unknown" for x in report.leaves):
        return "unknown"
    if case.faulty and (not expected or (missing and case.faulty not in (EVERY, LOCAL))):
        return "a faulty leaf isn't in the report"
    if any(x.ok for x in expected):
        return "false pass"
    if failed != expected or (not case.faulty and not report.ok):
        return "false alarm"
    if failed and not (all(x.remedy for x in failed) and any(x.source for x in failed)):
        return "no line or no remedy"
    return None


def report_on(case: Case) -> so.Report:
    """`explain` on the step as its authors would compile it."""
    built = case.build(1)
    return so.explain(strict=case.name in STRICT)(built.step, *built.args)
