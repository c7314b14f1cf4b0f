"""The fast engine as a run sees it: its threads, its falling back, and the presets that it covers."""

import re

import pytest
from cases import CASES, INTERRUPTIBLE, SAC, TINY, WALK
from comparing import differences, only_run, status
from processes import cli

import rlframe
from rlframe.config.compose import compose_job
from rlframe.config.presets import options, presets_of
from rlframe.envs.vec_wrappers import has_images
from rlframe.training.build import build


@pytest.mark.slow
def test_falling_back_is_logged_and_recorded_and_survives_a_resume(train, interrupt, capsys):
    overrides = [*CASES["leaves-the-engine"], INTERRUPTIBLE]
    calm = train(*overrides, out="calm")
    said = r"From step (1[23]\d), (updates run in torch, since toy_learners.py:\d+ branches on a tensor.*)\."
    ((step, reason),) = re.findall(said, "".join(capsys.readouterr()))
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert status(resumed)["engine_fallbacks"] == {reason: int(step)}
    assert status(resumed)["exact"] and not differences(resumed, calm)


@pytest.mark.slow
def test_weights_that_move_into_shared_memory_resume_exactly(train, interrupt):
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
def test_the_presets_without_images_or_lstms_are_compiled():
    for algo in set(options("presets")) - {"ars", "recurrent_ppo"}:
        for env_id in presets_of(algo).keys() - {"atari"}:
            small = ["env.n=1", "env.workers=0", "callbacks=[]", "total_timesteps=1000", "device=cpu"]
            with build(compose_job([f"algo={algo}", f"env.id={env_id}", *small]).settings) as run:
                if not has_images(run.model.observation_space):
                    assert run.built.engine.describe() == (["updates", "actions"], []), (algo, env_id)


@pytest.mark.slow
def test_giving_up_on_a_function_survives_a_resume(train, interrupt):
    overrides = [
        *SAC,
        *WALK,
        "algo._target_=own_algorithms.ReadsAnArray",
        "algo.replay_ratio=1",
        INTERRUPTIBLE,
    ]
    interrupt(200, *overrides)
    resumed = train(*overrides)
    assert "ReadsAnArray.weights, which changes all the time" in next(
        iter(status(resumed)["engine_fallbacks"])
    )
    assert status(resumed)["exact"] and not differences(resumed, train(*overrides, out="calm"))


def test_the_summary_names_the_line_that_keeps_the_updates_in_torch_and_the_fix(train, capsys):
    train(*SAC, *WALK, "algo._target_=own_algorithms.LogsAnItem", "total_timesteps=60")
    assert re.search(
        r"fast \(actions are compiled\)\n +Updates run in torch, since own_algorithms.py:\d+ turns a "
        r"tensor into a Python number\. Keep the tensor",
        capsys.readouterr().out,
    )


@pytest.mark.slow
def test_a_damaged_cache_and_one_that_cannot_be_written_cost_only_time(tmp_path):
    def weights(name, cache):
        result = cli(
            *TINY, *SAC, *WALK, f"output_dir={name}", cwd=tmp_path, env={"XDG_CACHE_HOME": str(cache)}
        )
        assert result.returncode == 0 and "in torch" not in result.stdout + result.stderr, result.stderr
        return rlframe.load(only_run(tmp_path / name), "final").model.policy.parameters_to_vector().tolist()

    expected = weights("first", tmp_path / "cache")
    kernels = list((tmp_path / "cache").rglob("k*"))
    assert len(kernels) > 20
    for file in kernels:
        file.write_bytes(file.read_bytes()[:-9])
    (tmp_path / "file").touch()
    assert weights("damaged", tmp_path / "cache") == weights("unwritable", tmp_path / "file") == expected
