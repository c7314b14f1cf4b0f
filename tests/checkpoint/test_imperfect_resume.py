"""Where a resume cannot be exact, or meets damage, it goes on in the best way left and says so."""

import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from cases import INTERRUPTIBLE, NORMALIZED, SAC, WALK
from comparing import buffer_rows, differences, progress, status

import rlframe
from rlframe.errors import RunError, UsageError
from rlframe.runs.folder import RunFolder
from rlframe.runs.store import FORMAT

CASE = [*SAC, *WALK, NORMALIZED, INTERRUPTIBLE, "buffer.size=600"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def rows_file(run, position):
    segments = json.loads((run / "checkpoints/210/buffer.json").read_text())["segments"]
    return run / "buffer" / segments[position]["file"]


def final_rows(run):
    return buffer_rows(RunFolder(run), run / "checkpoints/420")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("overrides", "on_resume", "reason"),
    [
        ("env.id=toys.UnrepeatableWalk", "", "is not repeatable.*self.np_random"),
        ("env.id=toys.OpaqueUnrepeatableWalk", "", "is not repeatable.*self.np_random"),
        ("env.restore=reset", "", "env.restore=reset cut the open episodes short"),
        (
            "+callbacks.mine._target_=toy_learners.Unsaveable",
            "",
            r"callbacks.mine.rates \(a generator\) could not",
        ),
        ("callbacks.checkpoint.save_replay_buffer=false", "", "buffer was not saved.*warms up again"),
        ("callbacks.checkpoint.save_vecnormalize=false", "", "statistics were not saved"),
        ("env.id=toys.GlobalWalk", "env.workers=1", "env.workers changed from 0 to 1"),
        ("threads=1", "threads=2", "threads changed from 1 to 2"),
    ],
)
def test_an_inexact_resume_warns_once_and_is_recorded(overrides, on_resume, reason, interrupt, train, capsys):
    interrupt(210, *CASE, overrides)
    run = train(*CASE, overrides, *on_resume.split())

    assert (status(run)["state"], status(run)["exact"]) == ("finished", False)
    assert re.search(reason, status(run)["inexact_reasons"][0])
    assert capsys.readouterr().err.count("not exact") == 1
    steps = [int(row["time/total_timesteps"]) for row in progress(run)]
    assert steps == sorted(set(steps))


@pytest.mark.slow
def test_episodes_that_cannot_go_on_are_marked_truncated(interrupt, train):
    case = [*CASE, "env.kwargs.length=null"]
    interrupt(210, *case)
    run = train(*case, "env.restore=reset")

    assert status(run)["verified"]["envs_by"] == "reset"
    rows = final_rows(run)
    assert np.flatnonzero(rows["dones"].any(axis=1)).tolist() == [210 // 3 - 1]
    assert rows["timeouts"][210 // 3 - 1].all()


@pytest.mark.slow
def test_without_its_buffer_a_run_warms_up_again(interrupt, train):
    case = [*CASE, "callbacks.checkpoint.save_replay_buffer=false", "algo.replay_ratio=1"]
    run = interrupt(210, *case)
    assert not (run / "buffer").exists()
    before = status(run)["n_updates"]
    assert status(train(*case))["n_updates"] == before + 420 - 258


@pytest.mark.slow
def test_a_resume_keeps_the_thread_and_worker_counts(interrupt, train):
    case = [*CASE, "env.id=toys.GlobalWalk"]
    interrupt(210, *case, "threads=2", "env.workers=1")
    run = train(*case)
    resumed = json.loads((run / "provenance.json").read_text())["resumes"][0]
    assert (resumed["threads"], resumed["workers"], status(run)["exact"]) == (2, 1, True)


@pytest.mark.slow
def test_damage_to_the_newest_checkpoint_costs_only_the_work_since_the_last(
    interrupt, train, tmp_path, capsys
):
    interrupted = interrupt(210, *CASE)
    undisturbed = train(*CASE, out="undisturbed")
    damages = {
        "model": lambda run: flip_a_bit(run / "checkpoints/210/model.zip"),
        "state": lambda run: truncate(run / "checkpoints/210/state.pkl"),
        "manifest": lambda run: (run / "checkpoints/210/manifest.json").unlink(),
        "rows": lambda run: flip_a_bit(rows_file(run, -1)),
    }
    for name, damage in damages.items():
        run = shutil.copytree(interrupted, tmp_path / name / interrupted.relative_to(tmp_path / "outputs"))
        damage(run)
        assert train(*CASE, out=name) == run
        assert "Falling back to the checkpoint at step 195" in capsys.readouterr().err
        assert differences(run, undisturbed) == []


@pytest.mark.slow
def test_damage_to_rows_that_every_checkpoint_shares_costs_only_rows(interrupt, train):
    run = interrupt(210, *CASE)
    flip_a_bit(rows_file(run, 0))
    train(*CASE)
    assert "left 189 of the buffer's 210 transitions" in status(run)["inexact_reasons"][0]
    assert status(run)["buffer_rows"] == 420 - 21


def test_a_run_with_no_good_checkpoint_is_not_started_afresh(interrupt, train):
    run = interrupt(210, *CASE)
    for model in run.glob("checkpoints/*/model.zip"):
        truncate(model)
    history = progress(run)
    with pytest.raises(RunError, match="restart=true"):
        train(*CASE)
    assert progress(run) == history and len(list(run.glob("checkpoints/*"))) == 2


@pytest.mark.slow
def test_damaged_side_files_do_not_stop_a_resume(interrupt, train):
    run = interrupt(210, *CASE)
    for name in ("status.json", "provenance.json", "config.yaml", "evaluations.npz", "best/model.zip"):
        truncate(run / name)
    assert status(train(*CASE))["exact"]
    assert rlframe.load(run, "best").model.num_timesteps > 210
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [132, 264, 393, 420]


def test_a_newer_format_is_refused_and_left_alone(interrupt, train):
    run = interrupt(210, *CASE)
    (run / "status.json").write_text(newer := json.dumps(status(run) | {"format": FORMAT + 1}))
    with pytest.raises(UsageError, match=f"format {FORMAT + 1}"):
        train(*CASE)
    assert (run / "status.json").read_text() == newer


@pytest.mark.slow
def test_a_write_that_the_disk_refuses_keeps_the_last_checkpoint(interrupt, train):
    run = interrupt(210, *CASE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(RunError, match="Free some space"):
            train(*CASE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status(run)["state"] == "failed"
    assert differences(train(*CASE), train(*CASE, out="undisturbed")) == []


def test_a_run_of_format_1_still_resumes(tmp_path):
    """The first release wrote data/format-1. Never regenerate it: add a folder for each new format."""
    shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "outputs")
    (run,) = (tmp_path / "outputs").glob("*/*/*")
    saved_rows = buffer_rows(RunFolder(run), run / "checkpoints/210")

    assert rlframe.train((tmp_path / "outputs/overrides.txt").read_text()) == run
    assert [status(run)[key] for key in ("state", "step", "resumes")] == ["finished", 420, 1]
    # Other versions or another processor are the only reasons allowed.
    assert not status(run)["exact"]
    assert all(" changed from " in reason for reason in status(run)["inexact_reasons"])
    assert (final_rows(run)[:70] == saved_rows).all()
    assert (final_rows(run)["observations"][70] == saved_rows["next_observations"][69]).all()
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [132, 264, 393, 420]
    assert RunFolder(run).read_settings().env.normalize
