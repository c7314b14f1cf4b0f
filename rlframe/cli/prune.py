"""`prune`: free the disk that finished runs hold."""

import argparse
import logging

from rlframe.config.values import format_bytes
from rlframe.errors import RlframeError, RunError, UsageError
from rlframe.runs.folder import find_runs
from rlframe.runs.retention import awaited_ids, free_disk, freeable_bytes
from rlframe.runs.survey import survey
from rlframe.text import plural, printable

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m rlframe prune",
        description="Deletes the replay buffers and all but the last checkpoint of the finished runs under "
        "DIR. best/, final/, the logs and unfinished runs stay as they are.",
    )
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    options = parser.parse_args(arguments)

    infos = survey(find_runs(options.dir))
    finished = [each for each in infos if each.state == "finished" and not each.folder.holder()]
    if others := len(infos) - len(finished):
        print(f"Leaving {plural(others, 'run')} alone: not finished.")
    awaited = awaited_ids(each.folder for each in infos if each.state != "finished")
    sizes = {}
    for each in finished:
        if each.status and each.status.id in awaited:
            print(printable(f"Leaving {each.folder} alone: an unfinished run has yet to start from it."))
        elif size := freeable_bytes(each.folder):
            sizes[each.folder] = size
    if not sizes:
        print("Nothing to free.")
        return
    for folder, size in sizes.items():
        print(printable(f"{format_bytes(size):>10}  {folder}"))
    total = format_bytes(sum(sizes.values()))
    print(
        f"Deleting the replay buffers and old checkpoints of {plural(len(sizes), 'run')} would free {total}."
    )
    if not (options.yes or _confirmed()):
        print("Nothing was deleted.")
        return

    freed, skipped = 0, 0
    for folder, size in sizes.items():
        try:
            free_disk(folder)
            freed += size
        except (RlframeError, OSError) as error:
            skipped += 1
            log.warning(printable(f"Skipped {folder}: {error}"))
    print(f"Freed {format_bytes(freed)}.")
    if skipped:
        raise RunError(f"{plural(skipped, 'run')} could not be pruned.")


def _confirmed() -> bool:
    try:
        return input("Delete them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        raise UsageError(
            "There was no answer, so nothing was deleted. --yes deletes without asking."
        ) from None
