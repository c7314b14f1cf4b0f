"""Envs and wrappers from other packages, which these tests install."""

import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from cases import DQN, INTERRUPTIBLE, PPO
from comparing import differences, episodes, status
from vector_toys import LIMIT

from rlframe.cli import eval as eval_verb
from rlframe.cli import export
from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.errors import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*WARN")]


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Without dependencies: those that the dev extra lacks are named. Returns whether it succeeded."""
    folder = tmp_path_factory.mktemp("packages") / "site-packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]

    def install(packages):
        return subprocess.run([*pip, *packages.split()], capture_output=True).returncode == 0

    assert install(
        "pettingzoo==1.28.0 supersuit==3.11.0 tinyscaler==1.2.8 mpe2==1.2.0 minigrid==3.3.0 "
        "mo-gymnasium==1.3.3 moviepy==1.0.3 decorator==4.4.2 proglog==0.1.12"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("SDL_VIDEODRIVER", "dummy")
        yield install


@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3"])
def test_supersuits_agents_are_seeded_and_truncated(base_class, install):
    recipe = make_recipe(EnvSettings(id="vector_toys.spread", kwargs={"base_class": base_class}))
    starts = []
    for _ in range(2):
        with closing(EnvPool(recipe, 6, 0, seed=0)) as env:
            env.seed(3)
            starts.append(env.reset())
            steps = [env.step(np.zeros(6, int)) for _ in range(LIMIT)]
    observations, _, dones, infos = steps[-1]
    assert np.array_equal(*starts) and dones.all() and all(info["TimeLimit.truncated"] for info in infos)
    assert [info["episode"]["r"] for info in infos] == pytest.approx(sum(step[1] for step in steps), abs=1e-4)
    # Agents that do nothing end close to where they were.
    assert np.allclose([info["terminal_observation"] for info in infos], steps[-2][0], atol=0.2)
    assert not np.allclose(observations, steps[-2][0], atol=0.2)


def test_a_shared_policy_trains_resumes_and_records_a_video(install, train, interrupt):
    case = [*PPO, "env.id=vector_toys.spread", "env.n=6", "env.normalize=true", INTERRUPTIBLE]
    interrupt(200, *case)
    run = train(*case)
    assert status(run)["exact"] and episodes(run) and status(run)["resumes"] == 1
    assert np.array_equal(
        *(np.load(each / "evaluations.npz")["results"] for each in (run, train(*case, out="whole")))
    )
    eval_verb.main([str(run), "--video", "film.gif"])
    assert Path("film.gif").stat().st_size > 1000


@pytest.mark.slow
def test_envpool_gives_right_transitions_and_resumes(install, train, interrupt):
    assets = [f"envpool-assets{part}==0.3.0" for part in ("", "-mujoco-large", "-mujoco-playground-humanoid")]
    if not install(" ".join(["envpool==1.2.5 optree==0.20.0 dm-env==2.0", *assets])):
        pytest.skip("EnvPool has no build for this platform")
    case = [*DQN, "env.id=vector_toys.pooled_cartpole", INTERRUPTIBLE]
    interrupt(200, *case)
    run = train(*case)
    assert status(run)["exact"] and differences(run, train(*case, out="undisturbed")) == []
    export.main([str(run), "--out", "buffer.npz"])
    data = np.load("buffer.npz")
    before, after = data["observations"], data["next_observations"]
    assert after[:, 0] == pytest.approx(before[:, 0] + 0.02 * before[:, 1], abs=1e-6)
    assert data["terminations"].any() and (data["rewards"] == 1).all()


@pytest.mark.slow
def test_minigrids_hint_works(install, train):
    case = [*PPO, "env.id=minigrid:MiniGrid-Empty-5x5-v0", "total_timesteps=48"]
    with pytest.raises(UsageError) as refusal:
        train(*case)
    hint = shlex.split(re.search("'env.wrappers.*", str(refusal.value))[0])
    assert status(train(*case, *hint))["state"] == "finished"


def test_mo_gymnasiums_linear_reward(install, train):
    wrapper = "{_target_:mo_gymnasium.wrappers.LinearReward,weight:{_target_:numpy.array,object:[0.5,0,0]}}"
    case = ["env.id=mo_gymnasium:mo-mountaincar-v0", "env.kwargs.max_episode_steps=10", "total_timesteps=48"]
    run = train(*PPO, *case, f"env.wrappers=[{wrapper}]")
    assert {float(each["r"]) for each in episodes(run)} == {status(run)["eval_return"]} == {-5}


def test_evaluation_leaves_trainings_films_alone(install, train):
    import imageio.v2 as imageio

    trigger = "{_target_:hydra.utils.get_method,path:watchers.every_hundred}"
    recorder = "_target_:stable_baselines3.common.vec_env.VecVideoRecorder,video_folder:films,video_length:3"
    case = ["env.id=CartPole-v1", "env.n=1", "env.kwargs.render_mode=rgb_array", "total_timesteps=48"]
    train(*PPO, *case, f"env.vec_wrappers=[{{{recorder},record_video_trigger:{trigger}}}]")
    (film,) = Path("films").iterdir()
    assert imageio.get_reader(film).get_next_data().shape == (400, 600, 3)  # evaluation's would show two envs
