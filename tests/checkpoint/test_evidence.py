"""`exact: true` rests on what the live run noted."""

import io
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cases import INTERRUPTIBLE, PPO, SAC, TINY, WALK
from comparing import buffer_rows, differences, episodes, only_run, progress, status
from processes import ENVIRONMENT

import rlframe
from rlframe.buffers.storage import read_attributes
from rlframe.runs.folder import RunFolder
from rlframe.snapshot import pickling
from rlframe.snapshot.contents import Items

HIDDEN = "+callbacks.mine._target_=toy_learners.CountsInTheEnvironment"


@pytest.mark.slow
def test_status_says_how_much_a_resume_verified(start, train):
    assert start(*SAC, *WALK, kill_at=("step", 270)).wait() == -signal.SIGKILL
    verified = status(train(*SAC, *WALK))["verified"]
    assert (verified["envs_by"], verified["env_transitions"]) == ("replay", 195)
    assert verified["weight_digests"] >= 5 and 243 <= verified["weights_until_step"] < 270


@pytest.mark.slow
def test_state_that_nothing_can_see_is_caught_by_the_weights_even_after_another_kill(start, tmp_path):
    for step in (230, 200, None):
        command = start(*PPO, *WALK, HIDDEN, kill_at=step and ("step", step))
        command.wait()
    (reason,) = status(only_run(tmp_path / "outputs"))["inexact_reasons"]
    assert reason.startswith("at step 192 the weights or observations differ")
    assert "not exact" in command.output


@pytest.mark.slow
def test_a_graceful_stop_leaves_evidence_and_no_other_trace(interrupt, train, monkeypatch):
    case = [*PPO, *WALK, INTERRUPTIBLE]
    run = interrupt(150, *case)
    assert status(run)["step"] == RunFolder(run).checkpoint_steps()[-1] == 192
    assert int(progress(run)[-1]["time/total_timesteps"]) == 192
    assert sum(int(episode["l"]) for episode in episodes(run)) <= 192
    assert status(train(*case))["verified"]["weights_until_step"] == 240
    assert differences(run, train(*case, out="undisturbed")) == []

    monkeypatch.setenv("CALLS", "0")
    interrupt(150, *case, HIDDEN, out="hidden")
    assert "at step 240" in status(train(*case, HIDDEN, out="hidden"))["inexact_reasons"][0]


@pytest.mark.slow
def test_a_callback_that_reaches_into_its_envs_is_exact_once_the_weights_match(interrupt, train):
    case = [*PPO, "env.id=toys.Curriculum", INTERRUPTIBLE, "+callbacks.mine._target_=toy_learners.ReachesIn"]
    undisturbed = train(*case, out="undisturbed")
    interrupt(150, *case)
    assert differences(train(*case), undisturbed) == []

    (interrupt(150, *case, out="no evidence") / "digests.txt").unlink()
    run = train(*case, out="no evidence")
    assert (
        differences(run, undisturbed) == ["status"] and "without proof" in status(run)["inexact_reasons"][0]
    )


@pytest.mark.slow
def test_a_class_of_the_main_script_that_draws_from_its_globals_is_not_taken_for_edited(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, numpy, rlframe, toys\n"
        "NOISE = numpy.random.default_rng(0)\n"
        "class Mine(toys.Walk):\n"
        "    def noise(self): return NOISE.normal(size=2)\n"
        "rlframe.train(sys.argv[1:])\n"
    )
    for step in ("150", ""):
        command = [sys.executable, "script.py", *TINY, *PPO, INTERRUPTIBLE, "env.id=__main__.Mine"]
        subprocess.run(command, env=ENVIRONMENT | {"SIGNAL_AT": step}, capture_output=True)
    assert [status(only_run(tmp_path / "outputs"))[key] for key in ("resumes", "inexact_reasons")] == [1, []]


def test_hardware_is_not_stepped_for_the_sake_of_evidence(interrupt):
    assert not (interrupt(150, *PPO, *WALK, INTERRUPTIBLE, "env.restore=reset") / "digests.txt").exists()


def test_data_that_never_changes_is_not_written(train):
    run = train(*PPO, "env.id=ingredients.Prices", "env.n=16", "algo.min_horizon=3")
    assert sum(file.stat().st_size for file in run.rglob("*") if file.is_file()) < 1_000_000


def test_each_row_keeps_its_own_info_when_the_env_reuses_an_array(train):
    run = train(*SAC, "env.id=toys:GoalWalk-v0", "buffer.her=true", "buffer.kwargs.copy_info_dict=true")
    with (run / "checkpoints/420/buffer.pkl").open("rb") as file:
        infos = read_attributes(file, {}.__getitem__)["infos"]
    assert len({info["position"].tobytes() for info in infos.ravel()}) == infos.size


@pytest.mark.parametrize("fixture", ["format-1-simulator", "format-2"])
def test_a_stored_run_with_a_simulator_and_a_callback_resumes_mid_episode(fixture, tmp_path):
    """Never regenerate these: add a folder for each new format."""
    shutil.copytree(Path(__file__).parents[1] / "data" / fixture, tmp_path / "outputs")
    (run,) = (tmp_path / "outputs").glob("*/*/*")
    saved = buffer_rows(RunFolder(run), run / "checkpoints/100")

    # The tests' own modules have been edited since these runs were written.
    assert rlframe.train((tmp_path / "outputs/overrides.txt").read_text() + " any_code=true") == run
    # Other code, other versions or another processor are the only reasons allowed.
    assert all(" changed" in reason for reason in status(run)["inexact_reasons"])
    rows = buffer_rows(RunFolder(run), run / "checkpoints/160")
    assert (rows[:50] == saved).all() and (rows["observations"][50] == saved["next_observations"][49]).all()
    assert int(progress(run)[-1]["mine/episodes"]) == len(episodes(run)) == rows["dones"].sum()


def test_the_names_inside_stored_pickles_still_load():
    def load(module, name):
        stored = io.BytesIO(f"c{module}\n{name}\n.".encode())
        return next(pickling.loads(stored, {}.__getitem__))[0]

    names = "block_of view_of transposed storage_of tensor_on function_in find empty_cell new_lock fill"
    for name in names.split():
        assert load("rlframe.envs.snapshot.pickling", name) is getattr(pickling, name)
    assert load("rlframe.envs.snapshot.contents", "Items") is Items
    assert callable(load("rlframe.envs.fields", "_update_attributes"))
