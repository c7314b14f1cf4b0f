"""Version 0.4.0 wrote data/format-2-project: a user's module, its data file, and three runs of them.

Never regenerate these runs. Each NAME.txt holds the overrides of the run under NAME/.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from comparing import buffer_rows, episodes, only_run, plain, progress, status, weights

import rlframe
from rlframe.cli import eval as eval_command
from rlframe.cli import export, report
from rlframe.runs.folder import RunFolder

RAIN = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]
REWARDS = [RAIN[day % len(RAIN)] for day in range(1, 81)]  # what each of the two envs gives in a whole run


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "data/format-2-project", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("garden", None)


def repeat_command(name, *overrides):
    return rlframe.train([*Path(f"{name}.txt").read_text().split(), *overrides])


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("name", "restore"),
    [("frames", "snapshot"), ("rollouts", "replay"), ("frames", "replay"), ("rollouts", "snapshot")],
)
def test_an_unfinished_run_resumes_with_its_envs_callback_and_history(name, restore, tmp_path):
    run = only_run(tmp_path / name)
    logged = progress(run)

    assert repeat_command(name, f"env.restore={restore}") == run

    assert [status(run)[key] for key in ("state", "step", "resumes")] == ["finished", 160, 1]
    assert status(run)["verified"]["envs_by"] == restore
    # Other versions or another processor are the only reasons allowed.
    assert all(" changed" in reason for reason in status(run)["inexact_reasons"])
    returns = [sum(REWARDS[start : start + 7]) for start in range(0, 77, 7) for _ in range(2)]
    assert [float(episode["r"]) for episode in episodes(run)] == returns
    assert float(progress(run)[-1]["garden/total"]) == 2 * sum(REWARDS)
    assert all(old.items() <= new.items() for old, new in zip(logged, progress(run), strict=False))


def test_compressed_frames_come_back(tmp_path):
    run = only_run(tmp_path / "frames")
    repeat_command("frames")
    fresh = repeat_command("frames", "output_dir=fresh")

    ours, theirs = (buffer_rows(RunFolder(each), each / "checkpoints/160") for each in (run, fresh))
    assert ours["rewards"][:, 0].tolist() == REWARDS
    assert np.array_equal(exported_observations(run), exported_observations(fresh))
    assert plain(ours["dones"]) == plain(theirs["dones"])


def exported_observations(run):
    export.main([str(run), "--out", "rows.npz", "--force"])
    return np.load("rows.npz")["observations"]


def test_a_finished_run_is_found_loaded_and_scored(tmp_path, capsys):
    run = only_run(tmp_path / "finished")
    final = weights(run / "final")

    assert repeat_command("finished") == run
    assert weights(run / "final") == final and status(run)["resumes"] == 0
    agent = rlframe.load(run)
    assert agent.predict(agent.make_env().reset(seed=0)[0])[0] in (0, 1)
    capsys.readouterr()
    eval_command.main([str(run), "--episodes", "1", "--json"])
    # The days go on from episode to episode, and the run's own evaluation has used the first two weeks.
    assert json.loads(capsys.readouterr().out)["mean_return"] == sum(REWARDS[14:21])


@pytest.mark.slow
def test_a_finished_run_is_reported(capsys):
    report.main(["finished", "--out", "report"])
    assert "garden.Garden" in capsys.readouterr().out
