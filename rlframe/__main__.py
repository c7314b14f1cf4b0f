"""The command line. A first word such as `status` selects a command; anything else goes to Hydra to train."""

import importlib
import sys

from rlframe.cli.terminal import reporting_errors
from rlframe.errors import UsageError, did_you_mean
from rlframe.system.garbage import note_own_process

# Each command is a module of rlframe.cli with a main(arguments).
VERBS = ("check", "status", "resume", "reproduce", "prune", "export", "eval", "report", "import-zoo")


def main() -> None:
    note_own_process()
    arguments = sys.argv[1:]
    verb = "train"
    with reporting_errors():
        if arguments and "=" not in arguments[0] and not arguments[0].startswith(("-", "~")):
            verb = arguments.pop(0)
            if verb not in VERBS:
                raise UsageError(
                    f"{verb} is not a command.{did_you_mean(verb, VERBS)} "
                    "A setting is written key=value, as in algo=sac; --help has examples."
                )
        importlib.import_module(f"rlframe.cli.{verb.replace('-', '_')}").main(arguments)


if __name__ == "__main__":
    main()
