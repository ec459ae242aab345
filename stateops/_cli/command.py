"""The `stateops` command: its arguments, and what each subcommand does."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from stateops import __version__
from stateops._cli import check
from stateops._cli.script import Script, ScriptNotFound, find_script
from stateops._core.arrays import LARGE_BYTES
from stateops._whole.judging import explain_all
from stateops._whole.rewriting import in_place_all


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = _parser().parse_args(argv)
    if options.command is None:
        return check.main()
    given = options.script if options.module is None else [*options.module, *options.script]
    if not given:
        options.parser.error("give a script, or -m and a module")
    try:
        script = find_script(given[0], given[1:], is_module=options.module is not None)
    except ScriptNotFound as error:
        options.parser.error(str(error))
    if options.command == "explain":
        return _explain(script, options)
    with in_place_all():
        return script.run()


def add_explain_options(parser: argparse.ArgumentParser) -> None:
    """Those of `explain_all`, which the command and the magic share."""
    parser.add_argument(
        "--min-bytes",
        type=_size,
        default=LARGE_BYTES,
        metavar="N",
        help="the size from which an array counts (default: %(default)s)",
    )
    parser.add_argument("--strict", action="store_true", help="fail harmless copies too")


def _size(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number of bytes, such as 65536; got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "stateops", description="With no command, checks the installation on this hardware."
    )
    parser.add_argument("--version", action="version", version=f"stateops {__version__}")
    commands = parser.add_subparsers(dest="command")
    summaries = {
        "explain": "run a script, and report the copies that its JAX programs make",
        "run": "run a script with in_place applied to all its JAX programs",
    }
    for name, summary in summaries.items():
        usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments ...]"
        command = commands.add_parser(name, help=summary, description=summary, usage=usage)
        command.set_defaults(parser=command)
        if name == "explain":
            command.add_argument("--json", type=Path, metavar="FILE", help="write it here too")
            command.add_argument("--check", action="store_true", help="exit with 1 unless it is ok")
            add_explain_options(command)
        command.add_argument(
            "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
        )
        command.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    return parser


def _explain(script: Script, options: argparse.Namespace) -> int:
    # Before the run, which may be long and may change the folder.
    path = options.json and options.json.absolute()
    if path and (path.is_dir() or not path.parent.is_dir()):
        options.parser.error(f"--json needs a file in a folder that exists; got {options.json}")
    stderr = sys.stderr
    with explain_all(min_bytes=options.min_bytes, strict=options.strict) as found:
        status = script.run()
    sys.stdout.flush()
    print(f"\n{found}", file=stderr)
    if any(program.cured_bytes for program in found.programs):
        print("`stateops run` runs a script under it.", file=stderr)
    if (
        not found.ok
        and not options.check
        and "--check" in [*options.script, *(options.module or ())]
    ):
        print("--check went to the script. To fail for waste, put it first.", file=stderr)
    if path:
        path.write_text(json.dumps(found.to_dict(), indent=2) + "\n")
    return status or int(options.check and not found.ok)
