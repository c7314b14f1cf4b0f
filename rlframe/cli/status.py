"""`status`: show the state of every run under a folder."""

import argparse
import json

from rlframe.config.targets import import_from_working_directory
from rlframe.runs.folder import find_runs
from rlframe.runs.inputs.project import Projects
from rlframe.runs.survey import overview, survey


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m rlframe status", description="Shows every run under DIR.")
    parser.add_argument("dir", metavar="DIR", nargs="?", default="outputs", help="default: outputs")
    parser.add_argument("--json", action="store_true", help="a list of each run's status.json, with its path")
    options = parser.parse_args(arguments)

    import_from_working_directory()  # to compare the user's current modules with each run's
    infos = survey(find_runs(options.dir))
    if options.json:
        projects = Projects()
        print("[" + ",\n ".join(json.dumps(info.to_dict(projects)) for info in infos) + "]")
    else:
        print(overview(infos) if infos else f"There are no runs under {options.dir}.")
