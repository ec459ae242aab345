"""The cell magics `%%explain` and `%%in_place`."""

import argparse
import shlex

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from stateops._cli.command import add_explain_options
from stateops._whole.judging import explain_all
from stateops._whole.rewriting import in_place_all


@magics_class
class StateopsMagics(Magics):
    shell: InteractiveShell

    @cell_magic
    def explain(self, line: str, cell: str) -> None:
        """Runs the cell under `stateops.explain_all`, and shows what that finds.

        Usage: `%%explain [--min-bytes N] [--strict] [NAME]`. NAME is a variable to store it in.
        """
        options = _explain_options(line)
        with explain_all(min_bytes=options.min_bytes, strict=options.strict) as found:
            result = self._run(cell)
        if options.name:
            self.shell.user_ns[options.name] = found
        display(found)
        _stop_on_error(result)

    @cell_magic
    def in_place(self, line: str, cell: str) -> None:
        """Runs the cell under `stateops.in_place_all`."""
        if line.strip():
            raise UsageError(f"%%in_place takes no arguments; got {line.strip()!r}")
        with in_place_all():
            result = self._run(cell)
        _stop_on_error(result)

    def _run(self, cell: str) -> ExecutionResult:
        is_silent = cell.rstrip().endswith(";")
        return self.shell.run_cell(f"\n{cell}", silent=is_silent)  # lines keep their numbers


def _explain_options(line: str) -> argparse.Namespace:
    parser = MagicArgumentParser("%%explain")
    add_explain_options(parser)
    parser.add_argument("name", nargs="?")
    options = parser.parse_args(shlex.split(line))
    if options.name and not options.name.isidentifier():
        raise UsageError(f"%%explain takes the name of a variable; got {options.name!r}")
    return options


class CellFailed(Exception):
    """Fails the outer cell, so that a notebook stops there. The error has been shown already."""

    def _render_traceback_(self) -> list[str]:
        return []


def _stop_on_error(result: ExecutionResult) -> None:
    if not result.success:
        raise CellFailed(repr(result.error_before_exec or result.error_in_exec))
