"""The `meta` device stands in for a GPU. Its tensors hold no data, so copying one out gives zeros here."""

import io

import pytest
import torch

from rlframe.snapshot import pickling


@pytest.mark.parametrize(
    ("model_device", "resumed_on", "expected"),
    [("cpu", "cpu", "meta"), ("meta", "meta", "meta"), ("meta", "cpu", "cpu")],
    ids=["an env's own device", "the model's device", "the model has moved"],
)
def test_a_tensor_comes_back_on_its_device(model_device, resumed_on, expected, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros_like(tensor, device="cpu"))
    pickled = pickling.dumps([torch.ones(3, device="meta")], pickling.Names({}, model_device))
    tensor, _ = next(pickling.loads(io.BytesIO(pickled.data), {pickling.DEVICE: resumed_on}.__getitem__))
    assert (tensor.device.type, tensor.shape) == (expected, (3,))
