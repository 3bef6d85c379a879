"""With no command: reports the installation, then runs and checks some operators and a small transformer."""

# This is `python -m torch_reduce_ops`, and `--help` prints the docstring. The commands are in _commands/.

from __future__ import annotations

import argparse
import sys

from ._commands import verify
from ._commands.check import check
from ._commands.scripts import launch

_COMMANDS = {
    "run": "runs an unchanged script under invariant",
    "audit": "runs a script, and prints the operators that invariant would not vouch for",
}


def main() -> int:
    """Parses the command line, runs the command, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m torch_reduce_ops", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == "run":
            command.add_argument("--strict", action="store_true", help="raise where it would warn")
            command.add_argument(
                "--allow", action="append", default=[], metavar="NAME", help="neither warn of NAME nor raise"
            )
        command.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
        command.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    verify.add_arguments(commands.add_parser("verify", help=verify.SUMMARY, description=verify.SUMMARY))
    args = parser.parse_args()
    if args.command is None:
        return check()
    if args.command == "verify":
        return verify.run(args)
    if not args.argv:
        parser.error(f"{args.command} needs a script, or -m and a module")
    mode = "strict" if args.command == "run" and args.strict else args.command
    launch(mode, getattr(args, "allow", []), args.argv, args.is_module)


if __name__ == "__main__":
    sys.exit(main())
