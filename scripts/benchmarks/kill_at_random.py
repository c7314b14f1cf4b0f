"""SIGKILLs runs at random moments, resumes them, and compares each with a run that was left alone.

.venv/bin/python scripts/benchmarks/kill_at_random.py [KILLS [SEED]]
"""

import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests/helpers"))  # for its cases, processes and comparison

from cases import CASES
from comparing import differences, only_run, status
from processes import Command, wait_until

# A checkpoint at almost every boundary, so that many kills fall inside a write.
OFTEN = ["callbacks.checkpoint.every=23"]


def launch(case: str, folder: Path) -> Command:
    """Returns once the run is built, since kills during Python's imports would prove little."""
    (folder / "output.txt").unlink(missing_ok=True)
    command = Command([*CASES[case], *OFTEN, f"output_dir={folder / 'outputs'}"], folder / "output.txt")
    wait_until(lambda: "folder " in command.output or command.wait(0) is not None)
    return command


def torture(case: str, root: Path, chance: random.Random) -> tuple[int, int, bool]:
    """The kills, those that left a half-written file, and whether the run came through unchanged."""
    calm, killed = root / "calm", root / "killed"
    calm.mkdir()
    killed.mkdir()
    reference, start = launch(case, calm), time.monotonic()
    assert reference.wait() == 0, reference.output
    duration, kills, inside_writes = time.monotonic() - start, 0, 0
    while (code := (command := launch(case, killed)).wait(chance.uniform(0, 0.6 * duration))) is None:
        if (code := command.kill()) != -signal.SIGKILL:
            break
        kills += 1
        duration *= 1.1  # on a machine that has slowed down, no attempt would reach a checkpoint
        inside_writes += any(killed.rglob(".*.tmp"))
    run = only_run(killed / "outputs")
    same = code == 0 and status(run)["exact"] and not differences(run, only_run(calm / "outputs"))
    return kills, inside_writes, same


def main(wanted: int = 200, seed: int = 0) -> None:
    chance, results = random.Random(seed), []
    for case in itertools.cycle(chance.sample(sorted(CASES), len(CASES))):
        with tempfile.TemporaryDirectory() as root:
            results.append(torture(case, Path(root), chance))
        print(
            f"{case:<32} {results[-1][0]:>2} kills  {'identical' if results[-1][2] else 'DIFFERS'}",
            flush=True,
        )
        kills, inside_writes, identical = map(sum, zip(*results, strict=True))
        if kills >= wanted:
            break
    print(f"{kills} kills, {inside_writes} inside a write: {identical} of {len(results)} runs identical")
    sys.exit(identical != len(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
