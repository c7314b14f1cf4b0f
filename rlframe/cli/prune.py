"""`prune`: free the disk that finished runs hold."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import suppress

from rlframe.config.values import format_bytes
from rlframe.errors import RlframeError, RunError, UsageError
from rlframe.runs.folder import RunFolder, find_runs, run_and_model
from rlframe.runs.retention import free_disk, freeable_bytes
from rlframe.runs.survey import survey
from rlframe.text import plural, printable
from rlframe.warmstart.twin import find_twin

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
    needed = {run for each in infos if each.state != "finished" for run in _sources_needed_by(each.folder)}
    sizes = {}
    for each in finished:
        if each.status and each.status.id in needed:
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


def _sources_needed_by(unfinished: RunFolder) -> Iterator[str]:
    """The ids of the runs whose checkpoint or buffer an unfinished run still has to load."""
    if unfinished.checkpoint_steps():
        return
    with suppress(RlframeError, OSError):  # a run that cannot be read cannot start either
        settings = unfinished.read_settings()
        buffer = settings.buffer
        sources = [settings.continue_from, *(buffer.prefill + buffer.demonstrations if buffer else ())]
        yield from (source.run_id for source in sources if source and source.run_id)
        if (twin := find_twin(settings, unfinished)) and twin.is_taken_by(settings):
            yield twin.status.id
        run, model = run_and_model(settings.init_from.location) if settings.init_from else (None, None)
        if run and model and model.isdecimal() and (status := run.read_status()):
            yield status.id


def _confirmed() -> bool:
    try:
        return input("Delete them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        raise UsageError(
            "There was no answer, so nothing was deleted. --yes deletes without asking."
        ) from None
