"""Two GPUs are only pretended here: these tests check what rlframe chooses, and compute on the CPU."""

import pytest
import torch
from cases import INTERRUPTIBLE, PPO, SAC, WALK
from comparing import status
from stable_baselines3 import A2C
from stable_baselines3 import PPO as StockPPO
from stable_baselines3 import SAC as StockSAC
from toys import PictureWalk, Walk

from rlframe.algos.devices import check_device, choose_device, largest_product, prepare_device
from rlframe.checkpoint.exactness import UNPROVEN_ON_A_GPU
from rlframe.errors import UsageError
from rlframe.runs.provenance import processor


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")


def sac(width):
    return StockSAC(
        "MlpPolicy", Walk(), buffer_size=1, policy_kwargs={"net_arch": [width, width]}, device="cpu"
    )


def test_auto_takes_the_gpu_for_images_and_large_networks_and_a_resume_keeps_its_own(request):
    small, large, images = sac(256), sac(1024), StockPPO("CnnPolicy", PictureWalk(), device="cpu")
    assert choose_device(large, True, None) == ("cpu", None)
    request.getfixturevalue("two_gpus")
    assert [choose_device(model, True, None)[0] for model in (small, large, images)] == [
        "cpu",
        "cuda",
        "cuda",
    ]
    assert [choose_device(large, True, "cpu")[0], choose_device(small, True, "NVIDIA H100")[0]] == [
        "cpu",
        "cuda",
    ]


def test_the_batch_of_a2c_is_its_rollout():
    assert largest_product(A2C("MlpPolicy", Walk(), n_steps=7, device="cpu")) == 64 * 64 * 7


@pytest.mark.parametrize("device", ["gpu", "cuda:one"])
def test_a_mistyped_device_is_explained(device):
    with pytest.raises(UsageError, match="expected auto, cpu, cuda"):
        check_device(device)


def test_beside_a_gpu_a_small_run_keeps_the_fast_engine_and_says_why(train, monkeypatch, capsys):
    monkeypatch.setattr("rlframe.algos.devices._has_gpu", lambda: True)
    train(*SAC, *WALK, "total_timesteps=3")
    summary = capsys.readouterr().out
    assert "device   cpu (networks this small are likely quicker" in summary and "engine   fast" in summary


def test_parallel_jobs_spread_over_the_gpus(two_gpus, monkeypatch):
    chosen = []
    for slot in "012":
        monkeypatch.setenv("RLFRAME_SLOT", slot)
        chosen.append(prepare_device("cuda"))
    assert (chosen, prepare_device("cuda:1")) == (["cuda:0", "cuda:1", "cuda:0"], "cuda:1")


@pytest.mark.slow
def test_on_a_gpu_exact_needs_a_digest_from_after_an_update(interrupt, train, monkeypatch):
    from rlframe.training import build

    conditions = build.current_conditions
    monkeypatch.setattr(build, "current_conditions", lambda *args: conditions(*args) | {"device": "a GPU"})
    case = [*PPO, *WALK, INTERRUPTIBLE]
    interrupt(150, *case)
    assert status(train(*case))["exact"]
    (interrupt(150, *case, out="no evidence") / "digests.txt").unlink()
    assert status(train(*case, out="no evidence"))["inexact_reasons"] == [UNPROVEN_ON_A_GPU]


def test_arm_processors_are_told_apart(tmp_path):
    (tmp_path / "cpuinfo").write_text("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n")
    assert processor(tmp_path / "cpuinfo").endswith("implementer 0x41, part 0xd40")
