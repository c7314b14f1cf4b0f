"""Runs whose buffers hold compressed frames."""

import errno
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from cases import DQN, ENVS, FILM, INTERRUPTIBLE, NORMALIZED, SAC, STACKED, WALK
from comparing import buffer_rows, contents, only_run, plain, progress, status, weights

import rlframe
from rlframe.buffers.frames import FrameCodec
from rlframe.buffers.storage import read_index
from rlframe.callbacks import buffer_memory
from rlframe.cli import export
from rlframe.errors import RunError, UsageError
from rlframe.runs import store
from rlframe.runs.folder import RunFolder

RUN = [*DQN, *FILM, STACKED]
BARE = ["threads=1", "callbacks.eval.every=1000", "callbacks.eval.max_steps=2"]
PLAIN = "buffer.storage=plain"


@pytest.fixture
def train(train):
    return lambda *overrides, **options: train(*overrides, *BARE, **options)


def last_checkpoint(run):
    return RunFolder(run).checkpoint(RunFolder(run).checkpoint_steps()[-1])


def outcome(run):
    return weights(run / "final"), plain(buffer_rows(RunFolder(run), last_checkpoint(run)))


def disk(run):
    return sum(file.stat().st_size for file in run.glob("buffer/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        RUN,
        ENVS["atari"],
        [*RUN, "algo.optimize_memory_usage=true", "buffer.kwargs.handle_timeout_termination=false"],
        [*RUN, NORMALIZED, "algo.n_steps=3"],
        [*SAC, "env.id=toys.Film", "env.kwargs.with_vector=true", STACKED],
    ],
)
def test_both_storages_learn_the_same_under_one_hash(overrides, train):
    frames, whole = train(*overrides), train(*overrides, PLAIN, out="plain")
    assert frames.name == whole.name and outcome(frames) == outcome(whole)
    assert disk(frames) < disk(whole) / 20
    assert float(progress(frames)[-1]["buffer/bytes"]) < float(progress(whole)[-1]["buffer/bytes"]) / 20


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("plain", "auto"), ("frames", "plain")])
def test_the_storage_may_change_at_a_resume(first, then, train, interrupt):
    expected = outcome(train(*RUN, INTERRUPTIBLE, out="whole"))
    interrupt(250, *RUN, *BARE, INTERRUPTIBLE, f"buffer.storage={first}")
    run = train(*RUN, INTERRUPTIBLE, f"buffer.storage={then}")
    assert outcome(run) == expected and status(run)["exact"]
    assert bool(read_index(last_checkpoint(run)).codecs) == (then == "auto")


def test_rows_that_a_failed_sync_has_lost_are_written_again(train, monkeypatch):
    fsync, failures = store.fsync, [OSError(errno.EIO, "Input/output error")]

    def lose_once(path):
        if path.suffix == ".rows" and failures:
            failure = failures.pop()  # first, since several threads sync at once
            path.write_bytes(bytes(path.stat().st_size))
            raise failure
        fsync(path)

    monkeypatch.setattr(store, "fsync", lose_once)
    run = train(*RUN, "total_timesteps=150")
    assert not failures and len(buffer_rows(RunFolder(run), last_checkpoint(run))) == 50


@pytest.mark.slow
def test_damage_costs_only_some_rows(train, interrupt):
    run = interrupt(250, *RUN, *BARE, INTERRUPTIBLE, "callbacks.checkpoint.keep=1")
    (run / "buffer" / read_index(last_checkpoint(run)).segments[3].file).write_bytes(b"")
    (reason,) = status(train(*RUN, INTERRUPTIBLE))["inexact_reasons"]
    assert 150 < int(re.search(r"left (\d+) of", reason)[1]) < 201


@pytest.mark.slow
def test_continuing_prefilling_and_exporting_match_plain_and_unpack_little(train, monkeypatch):
    sizes, unpack, found = [], FrameCodec.unpack, {}
    monkeypatch.setattr(
        FrameCodec, "unpack", lambda self, frames: sizes.append(frames.size) or unpack(self, frames)
    )
    monkeypatch.setattr("rlframe.buffers.frames._CHUNK_BYTES", 40_000)
    for storage in ("plain", "frames"):
        own = [*RUN, f"buffer.storage={storage}"]
        source = train(*own, out=storage)
        export.main([str(source), "--out", f"{storage}.npz"])
        later = [*own, "total_timesteps=440", "env.n=2"]
        runs = [
            train(*later, f"continue_from={source}", "buffer.size=100", out=storage),
            train(
                *later, f"continue_from={source}", "buffer.size=500", "buffer.prefill=plain.npz", out=storage
            ),
            train(*later, f"buffer.prefill={source}", "buffer.size=300", "total_timesteps=9", out=storage),
        ]
        assert max(sizes, default=0) <= 3 * 10  # stacks of three frames, in chunks of ten
        found[storage] = plain(dict(np.load(f"{storage}.npz"))), [outcome(run) for run in runs]
    assert found["frames"] == found["plain"]


def test_single_frames_are_stacked_into_a_prefill(train):
    transitions, pictures = rlframe.Transitions(), np.arange(1, 7, dtype=np.uint8).repeat(36 * 36)
    transitions.add_episode(pictures.reshape(6, 36, 36, 1), [0] * 5, [0] * 5, terminated=True)
    transitions.save("demo.npz")
    run = train(*RUN, "env.n=1", "buffer.prefill=demo.npz", "total_timesteps=1")
    rows = buffer_rows(RunFolder(run), last_checkpoint(run))
    assert rows["observations"][:3, 0, :, 0, 0].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert rows["next_observations"][4, 0, :, 0, 0].tolist() == [4, 5, 6]


def test_stock_sb3_reads_a_buffer_that_a_callback_saves(train):
    train(*RUN, "+callbacks.mine._target_=toy_learners.SavesItsBuffer")
    content = Path("buffer.pkl").read_bytes()
    assert b"rlframe" not in content and pickle.loads(content).observations.shape == (67, 3, 3, 36, 36)


@pytest.mark.slow
def test_a_buffer_that_a_callback_loads_in_mid_run_is_the_one_that_is_saved(train, interrupt):
    own = [*RUN, "+callbacks.mine._target_=toy_learners.ReloadsItsBuffer", INTERRUPTIBLE]
    interrupt(120, *own, *BARE)
    run = train(*own)
    assert outcome(run) == outcome(train(*RUN, out="undisturbed")) and status(run)["exact"]


@pytest.mark.slow
def test_a_buffer_far_beyond_plain_memory_starts(train):
    run = train(*RUN, "env.kwargs.shape=[200,200,3]", "buffer.size=1e6", "total_timesteps=30")
    assert status(run)["buffer_capacity"] == 999_999
    with pytest.raises(UsageError, match="This would fit"):
        train(*RUN, "env.kwargs.shape=[200,200,3]", "buffer.size=1e8", PLAIN)


@pytest.mark.slow
def test_a_buffer_that_outgrows_memory_warns_and_stops_with_a_checkpoint(
    train, monkeypatch, tmp_path, caplog
):
    noise = [
        *RUN,
        "env.kwargs.is_noise=true",
        "buffer.size=1e4",
        "total_timesteps=3000",
        "algo.learning_starts=2990",
    ]
    with monkeypatch.context() as patch:
        checks = iter([3_000_000, 2_500_000, 1_000_000])
        patch.setattr(buffer_memory, "_free_memory", lambda: (next(checks), "the cgroup"))
        patch.setattr(buffer_memory, "_RESERVE", 1_000_000)
        patch.setattr(buffer_memory, "_BYTES_BETWEEN_CHECKS", 1_600_000)
        with pytest.raises(RunError, match=r"(?s)the cgroup leaves 1\.0 MB.*continue_from=") as raised:
            train(*noise, "callbacks.checkpoint.every=null")
    run = only_run(tmp_path / "outputs")
    assert f"step {RunFolder(run).checkpoint_steps()[-1]:,}," in str(raised.value)
    assert "on course to outgrow memory" in (run / "train.log").read_text()
    assert status(train(*noise))["exact"]


@pytest.mark.slow
def test_a_class_with_row_attributes_is_saved_by_rows_and_may_hold_frames(train):
    own = [*RUN, "buffer._target_=toy_learners.Prioritised"]
    frames, whole = train(*own, "buffer.storage=frames"), train(*own, out="plain")
    assert outcome(frames) == outcome(whole) and disk(frames) < disk(whole) / 20
    assert contents(frames)["buffer whole"][0].keys() & {"priorities", "serials", "actions"} == {"priorities"}
    export.main([str(frames), "--out", "own.npz"])
    assert len(rlframe.Transitions.load("own.npz")) == 201


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ([*SAC, *WALK], "^buffer.storage=frames is for images of uint8"),
        ([*RUN, "buffer._target_=toy_learners.FadingBuffer"], "^buffer.storage=frames needs.*row_attributes"),
    ],
)
def test_frames_are_refused_where_they_cannot_apply(overrides, says, train):
    with pytest.raises(UsageError, match=says):
        train(*overrides, "buffer.storage=frames")
