"""What a checkpoint writes does not grow with data that stays the same."""

import io

import numpy as np
import pytest
from cases import INTERRUPTIBLE, PPO
from comparing import differences, status
from hypothesis import given, settings
from hypothesis import strategies as st

from rlframe.buffers.storage import RowDigests, read_rows, write_rows

HOARDER = [*PPO, "env.id=toys.Hoarder", "env.n=2", INTERRUPTIBLE]
TABLE_BYTES, HISTORY_BYTES = 4_000_000, 432 * 8_000


def megabytes(*paths):
    return sum(file.stat().st_size for path in paths for file in path.rglob("*") if file.is_file()) / 1e6


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_late_table_and_a_history_are_written_once(workers, interrupt, train):
    case = [*HOARDER, f"env.workers={workers}", "env.restore=snapshot", "callbacks.checkpoint.keep=all"]
    interrupt(200, *case)
    run = train(*case)

    assert status(run)["exact"] and status(run)["verified"]["envs_by"] == "snapshot"
    assert max(map(megabytes, (run / "checkpoints").iterdir())) < 0.2
    assert megabytes(run / "blobs") < (TABLE_BYTES + 1.6 * HISTORY_BYTES) / 1e6
    assert differences(run, train(*case, out="undisturbed")) == []


@pytest.mark.slow
def test_data_that_keeps_changing_does_not_pile_up(train):
    run = train(
        *HOARDER,
        "env.kwargs.is_restless=true",
        "callbacks.checkpoint.every=48",
        "callbacks.checkpoint.keep=1",
    )
    assert megabytes(run / "blobs") < 2 * (3 * TABLE_BYTES + HISTORY_BYTES) / 1e6


@pytest.mark.slow
@pytest.mark.parametrize("restore", ["auto", "snapshot"])
def test_envs_whose_blobs_are_damaged_come_back_by_replay_or_say_so(restore, interrupt, train):
    case = [*HOARDER, f"env.restore={restore}"]
    for file in (interrupt(200, *case) / "blobs").iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    run = train(*case)

    if restore == "auto":
        assert status(run)["exact"] and differences(run, train(*case, out="undisturbed")) == []
    else:
        assert "is damaged" in status(run)["inexact_reasons"][0]


@settings(max_examples=25)
@given(
    st.integers(1, 70),
    st.lists(st.tuples(st.integers(0, 90), st.lists(st.integers(0, 99), max_size=3)), min_size=1, max_size=6),
)
def test_rewritten_rows_reach_the_disk_and_no_others_are_written_again(tmp_path_factory, capacity, saves):
    folder, arrays = tmp_path_factory.mktemp("rows"), {"rewards": np.zeros((capacity, 2), np.float32)}
    rewards, digests, index, end = arrays["rewards"], RowDigests(), None, 0
    for added, rewritten in saves:
        for row in range(end, end := end + added):
            rewards[row % capacity] = row + 1
        for place in rewritten:
            rewards[place % capacity] *= -2
        earlier, index = (
            index,
            write_rows(folder, arrays, end, index, digests.update(arrays, min(end, capacity))),
        )

        loaded = index.new_arrays(capacity)
        files = ((each, io.BytesIO((folder / each.file).read_bytes())) for each in index.segments)
        read_rows(loaded, index, files, index.start, at=index.start % capacity)
        assert (loaded["rewards"] == rewards).all()
        if earlier:
            live = {each.file for each in earlier.segments if each.end > index.start}
            assert len(live - {each.file for each in index.segments}) <= len(rewritten)
