"""Sweeps and studies while the user edits."""

from pathlib import Path

import pytest
from editing import LENGTH, QUICK, write, write_env
from processes import cli
from sweeping import finish, stored

import rlframe

pytestmark = pytest.mark.slow

EDITOR = """
    from hydra.experimental.callback import Callback

    class Editor(Callback):
        def on_job_end(self, **_):
            open("reward.py", "w").write("R = 100")
"""


def rewards(output_dir="outputs"):
    return sorted(each["eval_return"] / LENGTH for each in stored(Path(output_dir)).values())


@pytest.mark.parametrize("sweeper", ["grid", "basic"])
def test_an_edit_reaches_the_next_command_and_not_the_jobs_that_wait(sweeper, tmp_path):
    write_env("return __import__('rew' + 'ard').R")
    write("reward.py", "R = 1")
    write("editor.py", EDITOR)
    sweep = [
        "-m",
        *QUICK,
        "seed=0,1",
        f"hydra/sweeper={sweeper}",
        "+hydra.callbacks.e._target_=editor.Editor",
    ]
    assert cli(*sweep, cwd=tmp_path).returncode == 0 and rewards() == [1, 1]
    assert len({file.stat().st_ino for file in tmp_path.glob("outputs/*/*/*/code/source.zip")}) == 1
    assert "reward changed after" in cli(*sweep, cwd=tmp_path).stdout and rewards() == [1, 1, 100, 100]


def test_a_sweep_over_a_variable_or_an_order_has_a_run_and_a_group_for_each(start):
    write_env("import os\nreturn float(os.environ['R']) + next(iter(self.options['stages'].values()))")
    axes = ["+r=1,2", "+hydra.job.env_set.R=${r}", "env.kwargs.stages={easy:10,hard:20},{hard:20,easy:10}"]
    finish(start("-m", *QUICK, *axes))
    assert rewards() == [11, 12, 21, 22]
    assert "4 already finished" in finish(start("-m", *QUICK, *axes))
    summary = rlframe.load_results("outputs").summary.set_index("label")["mean"]
    assert len(summary) == 4 and summary["ppo env.kwargs.stages.order=hard,easy env_set.R=2"] == 22 * LENGTH


def test_a_study_never_chooses_a_trial_from_before_an_edit(start):
    study = ["-m", *QUICK, "hydra/sweeper=optuna", "algo.gamma=interval(0.5,0.9)", "hydra.sweeper.n_trials=2"]
    for reward in (9, 1):
        write_env(f"return {reward}")
        output = finish(start(*study))
    assert "Starting a new study: mine changed" in output
    (best,) = Path("outputs/studies").glob("*.v2/*/*.yaml")
    assert f"which scored {LENGTH}." in best.read_text()
    write_env("return 9")
    assert "2 of 2 trials done" in finish(start(*study)) and rewards() == [1, 1, 9, 9]


def test_a_method_is_not_compared_across_envs_with_two_versions_of_its_code(tmp_path):
    for env, version in (("CartPole-v1", 1), ("Acrobot-v1", 2)):
        write("method.py", f"from stable_baselines3 import PPO\nclass Mine(PPO):\n    version = {version}")
        rlframe.train([*QUICK, f"env.id={env}", "algo._target_=method.Mine"])
    said = cli("report", "outputs", "--out", "report", cwd=tmp_path).stdout
    assert "Not compared across envs: ppo on CartPole-v1" in said and "a change to method" in said
