"""Which device a model trains on, and why."""

import os
import re

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlframe.envs.vec_wrappers import has_images
from rlframe.errors import UsageError
from rlframe.system.resources import SLOT

_LARGE_PRODUCT = 512 * 512 * 256  # a layer's weights times the batch; an estimate, which no GPU has checked


def check_device(device: str) -> None:
    """SB3 would fall back to the CPU without a word."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise UsageError(f"device={device}: expected auto, cpu, cuda, cuda:N or mps.")
    kind, _, index = device.partition(":")
    if kind in ("cuda", "mps") and getattr(torch, kind).device_count() <= int(index or 0):
        raise UsageError(f"device={device}: torch {torch.__version__} sees no such device. Set device=cpu.")


def largest_product(model: BaseAlgorithm) -> int:
    widest = max(parameter.numel() for parameter in model.policy.parameters())
    rollout = getattr(model, "n_steps", 0) * model.n_envs  # which is A2C's one batch
    return widest * (getattr(model, "batch_size", 0) or rollout)


def is_wide(model: BaseAlgorithm) -> bool:
    """Whether an update gains from more cores."""
    return model.device.type == "cpu" and largest_product(model) >= 256 * 256 * 64


def choose_device(on_cpu: BaseAlgorithm, is_fast: bool, earlier: str | None) -> tuple[str, str | None]:
    """For `device=auto`. `earlier` is the device of the checkpoint. There is a reason only beside a GPU."""
    if not _has_gpu():
        return "cpu", None
    if earlier:
        return "cpu" if earlier == "cpu" else "cuda", "as before the resume"
    if has_images(on_cpu.observation_space):
        return "cuda", "for images"
    if largest_product(on_cpu) >= _LARGE_PRODUCT:
        return "cuda", "for networks this large"
    how = "with the fast engine" if is_fast else "there"
    return "cpu", f"networks this small are likely quicker {how} than on the GPU"


def prepare_device(device: str) -> str:
    """Returns its full name. Call before the first computation on it."""
    if not device.startswith("cuda"):
        return device
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which LSTMs do not repeat
    slot = os.environ.get(SLOT, "")
    if device == "cuda" and slot.isdecimal():
        return f"cuda:{int(slot) % torch.cuda.device_count()}"
    return device


def _has_gpu() -> bool:
    return torch.cuda.is_available()
