"""Float32 array operations, each sent to the library that is quickest at its size.

The choice follows from shapes and the processor alone, never from timing, so that a run repeats bit for bit.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

Array = np.ndarray

# NumPy has the cheaper call. Above this many multiply-adds its BLAS would also start its own threads.
NUMPY_MAX_PRODUCT = 64**3
# From this many elements on, torch's element-wise loops repay their dearer call.
TORCH_MIN_ELEMENTS = 16_384
ONEDNN_MIN_SIDE = 96

_threshold_backward = th.ops.aten.threshold_backward.grad_input


def _onednn_beats_mkl() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, where oneDNN is then twice as fast on wide layers."""
    if not th.backends.mkldnn.is_available() or th.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()


USE_ONEDNN = _onednn_beats_mkl()


def aligned_zeros(*shape: int) -> Array:
    """MKL's rounding depends on alignment, which torch's allocator fixes and NumPy's does not."""
    return th.zeros(shape, dtype=th.float32).numpy()


def with_tensor(array: Array) -> Array:
    """The same memory, as an array that holds its tensor, like those of `aligned_zeros`."""
    return th.from_numpy(array).numpy()


def tensor_of(array: Array) -> th.Tensor:
    """Making a tensor costs as much as a small layer's arithmetic. A view's base is an array, never one."""
    base: object = array.base
    return base if isinstance(base, th.Tensor) else th.from_numpy(array)


def matmul(left: Array, right: Array, out: Array) -> Array:
    rows, inner = left.shape
    if inner == 1 and out.size >= TORCH_MIN_ELEMENTS:
        th.mul(tensor_of(left), tensor_of(right), out=tensor_of(out))
    elif inner * out.size <= NUMPY_MAX_PRODUCT:
        np.dot(left, right, out=out)
    elif USE_ONEDNN and min(rows, inner, right.shape[1]) >= ONEDNN_MIN_SIDE:
        product = th.ops.mkldnn._linear_pointwise(tensor_of(left), tensor_of(right.T), None, "none", [], "")
        np.copyto(out, product.numpy())
    else:
        th.mm(tensor_of(left), tensor_of(right), out=tensor_of(out))
    return out


def tanh(values: Array) -> Array:
    """In place. Torch's, because near saturation SAC's log-probability magnifies the last bit."""
    tensor_of(values).tanh_()
    return values


def _relu(values: Array, bias: Array) -> None:
    if values.size >= TORCH_MIN_ELEMENTS:
        tensor_of(values).add_(tensor_of(bias)).relu_()
    else:
        values += bias
        np.maximum(values, 0, out=values)


def _relu_backward(gradient: Array, output: Array) -> None:
    if gradient.size >= TORCH_MIN_ELEMENTS:
        tensor = tensor_of(gradient)
        _threshold_backward(tensor, tensor_of(output), 0, grad_input=tensor)
    else:
        gradient *= output > 0


def _tanh(values: Array, bias: Array) -> None:
    values += bias
    tanh(values)


def _tanh_backward(gradient: Array, output: Array) -> None:
    gradient *= 1 - output * output


class Activation(NamedTuple):
    """In-place `forward(values, bias)` and `backward(gradient, output)`."""

    forward: Callable[[Array, Array], None]
    backward: Callable[[Array, Array], None]


ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation(_relu, _relu_backward),
    nn.Tanh: Activation(_tanh, _tanh_backward),
}
