"""Bad input names the key and the fix, and leaves nothing behind."""

import os
import re
import subprocess
import sys

import pytest
from cases import SAC, WALK
from comparing import status
from processes import cli

import rlframe
from rlframe.errors import UsageError

BAD = {
    "algo.lerning_rate=1": "Did you mean algo.learning_rate",
    "gamma=0.9": "Did you mean algo.gamma",
    "+algo.lerning_rate=1": "SAC takes no such argument. Did you mean learning_rate",
    "+algo.seed=1": "algo.seed",
    "algo=sca": "Did you mean sac",
    "algo=ppo_lstm": "Did you mean recurrent_ppo",
    "algo.n_envs=2": r"Did you mean env\.n\?",
    "algo.normalize=true": "Did you mean env.normalize",
    "callbacks.early_stop.patience=3": "callbacks=.checkpoint,eval,best_model,early_stop.",
    "env=Hopper-v5": "env.id",
    "env.id=Pendulm-v1": "Did you mean Pendulum-v1",
    "env.id=nowhere:Thing-v0": "no module nowhere",
    "env.id=toys.Wlak": "Did you mean Walk",
    "env.id=Hopper-v3": "Use Hopper-v5",
    "env.kwargs.gravity=1": "env.kwargs.gravity",
    "env.eval_kwargs.gravity=1": "env.eval_kwargs.gravity",
    "env.id=toys.Walk env.eval_kwargs.size=3": "env.eval_kwargs: the model's observations are",
    "env.wrappers=[gymnasium.wrappers.TimeLimit]": "env.wrappers.*max_episode_steps",
    "env.n=0": "env.n=0",
    "env.n=2.5": "env.n=2.5",
    "env.n=true": "env.n=True",
    "env.n=1e9": "env.n",
    "env.workers=3": "env.workers=3 is more than env.n=1",
    "total_timesteps=100,000": "100_000",
    "algo=dqn": "needs discrete actions.*algo=sac",
    "env=cartpole": "needs continuous actions.*algo=dqn",
    "algo=ppo env=cartpole algo.use_sde=true": "algo.use_sde",
    "algo=maskable_ppo env=cartpole": "action_masks",
    "algo=crossq env.id=toys.PictureWalk": "CnnPolicy",
    "algo=ppo algo.batch_size=1": "algo.batch_size",
    "algo=ppo algo.rollout_size=64 algo.n_steps=8": "set the same thing",
    "algo=ppo env.id=Blackjack-v1": "FlattenObservation",
    "algo=ppo env.id=FrozenLake-v1 env.normalize=true": "env.norm_obs=false",
    "algo=ppo env.id=FrozenLake-v1 env.frame_stack=2": "env.frame_stack",
    "algo.gamma=1.5": "algo.gamma=1.5",
    "algo.learning_rate=fast": "algo.learning_rate='fast'.*lin_3e-4",
    "algo.policy_kwargs.activation_fn=relo": "Did you mean ReLU",
    "algo.policy_kwargs.depth=2": "algo.policy_kwargs.depth",
    "algo.policy_kwargs.net_arch={pi:[8]}": "SAC rejects these settings.*qf",
    "algo.optimize_memory_usage=true": "handle_timeout_termination=false",
    "env.id=toys.GoalWalk algo.n_steps=3": "algo.n_steps=3.*Dict",
    "env.n=2 algo.train_freq=[1,episode]": "algo.train_every",
    "env.n=20 buffer.size=10": "buffer.size=10.*env.n=20",
    "buffer.size=1e12": r"This would fit: buffer=total buffer.size=\d+",
    "buffer=memory buffer.limit=8": "as in 8GB",
    "buffer=memory buffer.limit=lots": "8GiB",
    "buffer=fraction buffer.size=5": "buffer=fraction takes fraction",
    "buffer.her=true": "goal env",
    "callbacks=[best_model]": "callbacks.best_model.source=train",
    "+callbacks.mine._target_=toy_learners.StopAt": "callbacks.mine.*step",
    "device=cuda:99": "device=cpu",
    "output_dir=/dev/null/runs": "output_dir",
    "hydra.run.dir=here": "output_dir",
}


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("overrides", BAD)
def test_bad_input(overrides, tmp_path):
    with pytest.raises(UsageError, match=re.compile(BAD[overrides], re.DOTALL)) as raised:
        rlframe.train(overrides.split())
    assert len(str(raised.value).splitlines()) <= 3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("arguments", ["algo.lerning_rate=1", "stats", "env.n=[1"])
def test_the_command_line_shows_no_traceback(arguments, tmp_path):
    result = cli(arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: ") and len(result.stderr.splitlines()) <= 3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("ALE/Pong-v5", "ale_py", "atari"),
    ],
)
def test_a_missing_extra_gives_the_install_command(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install 'rlframe\[{extra}\]'"):
        rlframe.train(["algo=ppo", f"env.id={env_id}"])


@pytest.mark.slow
def test_bad_input_on_resume_leaves_the_run_as_it_was(interrupt, train):
    case = [*SAC, *WALK, "+callbacks.signal._target_=toy_learners.SignalAt"]
    run = interrupt(100, *case)
    before = status(run)
    with pytest.raises(UsageError):
        train(*case, "device=cuda:99")
    assert status(run) == before


def test_an_error_on_importing_the_users_module_is_theirs(tmp_path):
    (tmp_path / "broken_env.py").write_text("import not_installed_anywhere\n")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        rlframe.train(["env.id=broken_env.Thing"])


def test_a_reader_that_leaves_early_gets_no_traceback(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rlframe", "status", tmp_path]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_flag_of_rl_zoos_is_explained(tmp_path):
    result = cli("--algo", "ppo", "--env", "CartPole-v1", cwd=tmp_path)
    assert result.returncode == 2 and "--algo is not a flag" in result.stderr
