"""`status`: every run under a folder."""

import argparse
import json

from rlframe.runs.folder import find_runs
from rlframe.runs.standing import survey
from rlframe.runs.table import runs_table


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m rlframe status", description="Shows every run under DIR.")
    parser.add_argument("dir", metavar="DIR", nargs="?", default="outputs", help="default: outputs")
    parser.add_argument("--json", action="store_true", help="a list of each run's status.json, with its path")
    options = parser.parse_args(arguments)

    standings = survey(find_runs(options.dir))
    if options.json:
        print("[" + ",\n ".join(json.dumps(standing.to_dict()) for standing in standings) + "]")
    else:
        print(runs_table(standings) if standings else f"There are no runs under {options.dir}.")
