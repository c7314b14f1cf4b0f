"""`report`: learning curves and a table across seeds."""

import argparse

from rlframe.cli.arguments import user_path
from rlframe.errors import UsageError
from rlframe.runs.folder import find_runs
from rlframe.runs.survey import survey


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m rlframe report", description="Curves and tables of the runs under DIR, grouped over seeds."
    )
    parser.add_argument("dir", metavar="DIR", nargs="?", default="outputs", help="default: outputs")
    parser.add_argument("--out", metavar="FOLDER", type=user_path, required=True)
    parser.add_argument(
        "--score",
        choices=["last", "held-out"],
        default="last",
        help="a run's last evaluation (default), or what `eval --save` measured on fresh episodes",
    )
    parser.add_argument("--exact-only", action="store_true", help="leave out runs whose resume was not exact")
    options = parser.parse_args(arguments)
    if not (folders := find_runs(options.dir)):
        raise UsageError(f"There are no runs under {options.dir}.")

    from rlframe.results.groups import gather
    from rlframe.results.plots import write_curves
    from rlframe.results.tables import write_tables

    groups, unreadable = gather(survey(folders), options.score, options.exact_only)
    if not groups:
        raise UsageError(f"No run under {options.dir} can be read. {unreadable[0]}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        table = write_tables(groups, unreadable, options.score, options.out)
        write_curves(groups, options.out)
    except OSError as error:
        raise UsageError(
            f"--out: cannot write to {error.filename or options.out}: {error.strerror}."
        ) from None
    print(f"{table}\nWrote curves.png, curves.pdf, summary.md, summary.csv and runs.csv to {options.out}")
