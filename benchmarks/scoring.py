"""Comparing the report of `explain` with the labels of other libraries' steps."""

import time

from third_party import CASES
from third_party.case import EVERY, LOCAL, Case
from third_party.held_out import HELD_OUT

import stateops as so

LABELLED_BYTES = 256 << 10  # the labels say nothing of smaller leaves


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


def main() -> None:
    """Prints the score of the default options on the suite, and then on the held-out steps."""
    for title, cases in {"suite": CASES, "held out": HELD_OUT}.items():
        right, ratios = 0, []
        for case in cases:
            built = case.build(1)
            start = time.perf_counter()
            try:
                wrong = mistake(case, so.explain(built.step, *built.args))
                first = time.perf_counter()
                so.explain(built.step, *built.args)  # JAX has kept the program: only analysis
                analysis = time.perf_counter() - first
                ratios.append(analysis / (first - start - analysis))
            except (TypeError, ValueError) as error:
                wrong = f"refused: {error}"
            right += wrong is None
            if wrong:
                print(f"{case.name}: {wrong}")
        print(
            f"{title}: {right} of {len(cases)} right; analysis / compile at most {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
