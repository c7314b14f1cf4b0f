"""`continue_from` and `init_from`."""

import pickle
import shutil
import signal
import sys

import pytest
from cases import CASES, DISCRETE, NORMALIZED, PPO, SAC, TINY, WALK
from comparing import contents, differences, only_run, plain, status, weights
from recording import as_set, buffer_of, record
from stable_baselines3 import A2C
from stable_baselines3 import SAC as StockSAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize
from toys import Walk

import rlframe
from rlframe import RlframeError
from rlframe.config.job import Job
from rlframe.runs.folder import RunFolder
from rlframe.training.lifecycle import run_job

# A continued run has a history of its own, which starts where the source ended.
HISTORY = {"progress.csv", "monitor", "evaluations", "tensorboard", "best", "best.json", "status"}
HISTORY |= {"model._num_timesteps_at_start"}
KEEP = "callbacks.checkpoint.keep=all"
SOURCE = [*SAC, *WALK, NORMALIZED, "total_timesteps=96", KEEP]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return rlframe.train([*TINY, *SOURCE, f"output_dir={tmp_path_factory.mktemp('source')}"])


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def last_model(run):
    return load_from_zip_file(run / "final/model.zip")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "sac-her",
        "ppo-sde",
        *slow("sac-n-step", "td3", "dqn-lean", "own-algorithm", "own-callback", "own-buffer", "ars"),
    ],
)
def test_raising_only_the_total_equals_the_longer_run(train, case):
    steady = ["algo.exploration_initial_eps=0.3", "algo.exploration_final_eps=0.3"] if "dqn" in case else []
    small = [] if case in ("ppo-sde", "ars") else ["buffer.size=78"]
    settings = [*CASES[case], *steady, *small, "callbacks.eval.episodes=1"]
    short = train(*settings, "total_timesteps=96")
    continued = train(*settings, "total_timesteps=170", f"continue_from={short}")

    assert status(continued)["step"] > status(short)["step"]
    assert set(differences(continued, train(*settings, "total_timesteps=170"))) <= HISTORY


@pytest.mark.slow
def test_so_it_does_with_a_prefill_in_a_buffer_that_grows_with_the_total(train, capsys):
    record(steps=20).save("demos.npz")
    settings = [override for override in SOURCE if not override.startswith("buffer.size")]
    settings += ["buffer=fraction", "buffer.prefill=demos.npz", "algo.n_steps=2"]
    short = train(*settings, "total_timesteps=24")
    continued = train(*settings, f"continue_from={short}")

    assert "is not added again" in capsys.readouterr().out
    assert set(differences(continued, train(*settings))) <= HISTORY


@pytest.mark.slow
def test_a_run_continues_without_a_callback_whose_code_is_gone(train, tmp_path, capsys):
    (module := tmp_path / "gone.py").write_text(
        "from toy_learners import ShrinkGamma\nclass Note: pass\n"
        "class Mine(ShrinkGamma):\n    def _on_rollout_end(self): self.note = Note()\n"
    )
    short = train(*SOURCE, "+callbacks.mine._target_=gone.Mine")
    module.unlink()
    assert "gone" not in sys.modules
    run = train(*SOURCE, "total_timesteps=108", f"continue_from={short}")
    assert (
        status(run)["n_updates"] == status(short)["n_updates"] + 2
        and "continue_from:" not in capsys.readouterr().err
    )


def test_the_new_settings_win_and_the_state_carries_over(train, source):
    changed = ["algo.gamma=0.5", "algo.learning_rate=0.01", "algo.batch_size=4", "algo.ent_coef=0.25"]
    changed += ["algo.policy_kwargs.optimizer_kwargs={eps:0.001}", "algo.replay_ratio=0.5"]
    run = train(*SOURCE, *changed, "total_timesteps=108", f"continue_from={source}")
    data, parameters, variables = last_model(run)
    updates = status(source)["n_updates"] + 6

    assert weights(run / "checkpoints/96")[0]["policy"] == weights(source / "final")[0]["policy"]
    assert (data["gamma"], data["batch_size"], variables["ent_coef_tensor"]) == (0.5, 4, 0.25)
    (group,), state = parameters["actor.optimizer"]["param_groups"], parameters["actor.optimizer"]["state"]
    assert (group["lr"], group["eps"], state[0]["step"], status(run)["n_updates"]) == (
        0.01,
        0.001,
        updates,
        updates,
    )
    assert pickle.loads((run / "final/vecnormalize.pkl").read_bytes()).gamma == 0.5


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("size", "kept", "message"), [(500, 96, "all 96"), (40, 40, "the newest 40 of the 96")]
)
def test_another_env_count_and_size_re_lay_the_buffer(train, source, capsys, size, kept, message):
    run = train(*SOURCE, "env.n=20", f"buffer.size={size}", "total_timesteps=136", f"continue_from={source}")
    carried, before = as_set(buffer_of(run, 96)), contents(source)

    assert f"Kept {message} transitions" in capsys.readouterr().out
    assert len(carried) == kept and carried <= as_set(buffer_of(source))
    assert status(run)["step"] == 136 and status(run)["n_updates"] > before["status"]["n_updates"]
    assert pickle.loads((run / "checkpoints/96/vecnormalize.pkl").read_bytes()).obs_rms.count > 96


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sac-her", "own-buffer", *slow("dqn-lean", "recurrent_ppo")])
def test_other_buffers_and_algorithms_continue_with_another_env_count(train, case):
    short = train(*CASES[case], "total_timesteps=90", *([] if "ppo" in case else ["buffer.size=78"]))
    run = train(*CASES[case], "env.n=2", "total_timesteps=120", KEEP, f"continue_from={short}")

    assert status(run)["n_updates"] > status(short)["n_updates"]
    if case == "sac-her":
        assert as_set(buffer_of(run, 90)) == as_set(buffer_of(short))


@pytest.mark.slow
def test_a_source_without_its_buffer_warms_up_again(train, capsys):
    short = train(
        *SOURCE,
        "callbacks.checkpoint.save_replay_buffer=false",
        "callbacks.checkpoint.save_vecnormalize=false",
    )
    run = train(*SOURCE, "total_timesteps=120", f"continue_from={short}")

    assert "warms up again" in capsys.readouterr().err
    assert (status(run)["buffer_rows"], status(run)["n_updates"]) == (24, status(short)["n_updates"])
    assert pickle.loads((run / "final/vecnormalize.pkl").read_bytes()).obs_rms.count > 120  # from final/


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("total_timesteps=96", "at step 96 already"),
        ("algo=td3", "Set algo=sac"),
        ("algo.policy_kwargs.net_arch=[9]", r"its network is not this run's.*\(8, 2\).*\(9, 2\)"),
        ("algo.policy_kwargs.activation_fn=tanh", "activation_fn=ReLU"),
        ("env.kwargs.size=3", "the model's observations are"),
        ("env.normalize=false", "Set env.normalize=true"),
    ],
)
def test_what_cannot_carry_over_is_refused_before_a_folder_is_left(train, source, tmp_path, change, message):
    with pytest.raises(RlframeError, match=message):
        train(*SOURCE, "total_timesteps=200", f"continue_from={source}", change)

    assert not (tmp_path / "outputs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["continue_from", "init_from"])
def test_killed_it_resumes_exactly_without_the_source(train, start, source, tmp_path, key):
    case = [*SOURCE, "env.n=4", "total_timesteps=200"]
    undisturbed = train(*case, f"{key}={source}", out="undisturbed")
    moved = shutil.copytree(source, tmp_path / "ré = moved")
    command = start(*case, f"{key}={moved}", kill_at=("step", 1))
    assert command.wait() == -signal.SIGKILL, command.output
    shutil.rmtree(moved)
    folder = RunFolder(only_run(tmp_path / "outputs"))
    resumed = run_job(Job(folder.read_settings()), folder)

    assert (resumed.resumes, resumed.exact, resumed.id) == (1, True, status(undisturbed)["id"])
    assert differences(folder.path, undisturbed) == []


def test_init_from_takes_a_stock_models_weights_and_statistics_and_nothing_else(train, tmp_path):
    env = VecNormalize(make_vec_env(Walk, 2, seed=0, env_kwargs={"discrete": True}))
    stock = A2C("MlpPolicy", env, policy_kwargs={"net_arch": [8]}).learn(100)
    stock.save("stock")
    env.save("vecnormalize.pkl")
    run = train(*PPO, *DISCRETE, NORMALIZED, "init_from=stock", "total_timesteps=48", KEEP)
    first = weights(run / "checkpoints/0")[0]

    assert first["policy"] == plain(stock.policy.state_dict()) and not first["policy.optimizer"]["state"]
    statistics = pickle.loads((run / "checkpoints/0/vecnormalize.pkl").read_bytes())
    assert plain(statistics.obs_rms) == plain(env.obs_rms)


@pytest.mark.slow
def test_init_from_explains_a_mismatch(train, source, tmp_path):
    StockSAC("MlpPolicy", Walk(), buffer_size=1, policy_kwargs={"net_arch": [8]}).save("sac.zip")
    (tmp_path / "text.zip").write_text("not a model")
    for overrides, message in [
        ([*PPO, *WALK, "init_from=sac.zip"], "stable_baselines3.sac.policies"),
        ([*SAC, "init_from=sac.zip"], "the model's observations are"),
        ([*SAC, *WALK, "init_from=text.zip"], r"not a whole \.zip"),
        ([*SOURCE, f"init_from={source}", "env.norm_obs=false"], "Set env.norm_obs"),
        ([*SAC, *WALK, f"init_from={source}"], "Set env.normalize=true"),
        ([*SOURCE, "init_from=sac.zip", f"continue_from={source}"], "Set one of them"),
    ]:
        with pytest.raises(RlframeError, match=message):
            train(*overrides)
    assert not (tmp_path / "outputs").exists()


class DecaysTau(BaseCallback):
    def _on_step(self):
        self.model.tau *= 0.9
        return True


@pytest.mark.slow
def test_a_hyperparameter_that_a_callback_has_changed_carries_over_into_a_larger_buffer(train):
    case = [*SAC, *WALK, f"+callbacks.decay._target_={__name__}.DecaysTau"]
    short = train(*case, "total_timesteps=96", "buffer.size=120")
    longer = [*case, "total_timesteps=192", "buffer.size=300"]
    continued, whole = train(*longer, f"continue_from={short}"), train(*longer)
    assert last_model(continued)[0]["tau"] == last_model(whole)[0]["tau"]
    assert status(continued)["buffer_rows"] == 192
