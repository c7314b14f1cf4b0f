"""The fast engine as a run sees it: its threads, its falling back, and the presets that it covers."""

import pytest
from cases import CASES, INTERRUPTIBLE, SAC, TINY, WALK
from comparing import differences, status
from processes import cli

from rlframe.config.compose import compose_job
from rlframe.config.presets import options, presets_of
from rlframe.envs.vec_wrappers import has_images
from rlframe.training.build import build


@pytest.mark.slow
def test_falling_back_is_logged_and_recorded_and_survives_a_resume(train, interrupt, capsys):
    overrides = [*CASES["leaves-the-engine"], INTERRUPTIBLE]
    calm = train(*overrides, out="calm")
    said = (
        "From step 120, slower torch code stands in for the fast engine: frozen parameters are not covered."
    )
    assert "".join(capsys.readouterr()).count(said) == 1
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["engine_fallbacks"] == {"frozen parameters are not covered": 120}
    assert status(resumed)["exact"] and not differences(resumed, calm)


@pytest.mark.slow
def test_weights_that_were_shared_keep_the_engine_out_after_a_resume(train, interrupt):
    overrides = [*CASES["ppo"], "+callbacks.mine._target_=toy_learners.SharesWeights", INTERRUPTIBLE]
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["exact"] and not differences(resumed, train(*overrides, out="calm"))


@pytest.mark.slow
def test_wide_networks_take_the_cores_of_the_run_and_end_with_the_same_bits(train, monkeypatch, capsys):
    runs = []
    for cores in (1, 3):
        monkeypatch.setattr("rlframe.algos.build.usable_cpus", lambda cores=cores: cores)
        wide = ["algo.policy_kwargs.net_arch=[256,256]", "algo.batch_size=128", "algo.replay_ratio=0.02"]
        runs.append(train(*SAC, *WALK, *wide, out=f"on{cores}"))
        assert f"cpu, {cores} thread" in capsys.readouterr().out
    assert not differences(*runs)


@pytest.mark.slow
def test_three_in_four_presets_without_images_run_fast():
    is_fast = []
    for algo in options("presets"):
        for env_id in presets_of(algo).keys() - {"atari"}:
            small = ["env.n=1", "env.workers=0", "callbacks=[]", "total_timesteps=1000", "device=cpu"]
            with build(compose_job([f"algo={algo}", f"env.id={env_id}", *small]).settings) as run:
                if not has_images(run.model.observation_space):
                    is_fast.append(run.built.engine is not None)
    assert sum(is_fast) / len(is_fast) >= 0.75


@pytest.mark.slow
def test_with_numbas_jit_disabled_a_run_trains_on_sb3(tmp_path):
    result = cli(*TINY, *SAC, *WALK, cwd=tmp_path, env={"NUMBA_DISABLE_JIT": "1"})
    assert result.returncode == 0 and "sb3 (NUMBA_DISABLE_JIT is set)" in result.stdout, result.stderr
