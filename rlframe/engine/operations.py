"""torch's ATen operations, written in the graph's primitives.

Each function has ATen's arguments, with a `Value` for each tensor. The trace gives its result the shape and
the dtype that torch's result has, so reductions here always keep their axes. An operation that is not here,
or whose function raises NotImplementedError, runs in torch between the compiled parts.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from rlframe.engine.graph import Value, apply, assemble, constant, positions, product, where

_LONGEST_SEARCH = 128
"""Indexing and sorting compare every position along an axis. On longer axes, torch is quicker."""

exp, log, log1p, tanh, sqrt = (partial(apply, name) for name in ("exp", "log", "log1p", "tanh", "sqrt"))
absolute, equal, maximum, minimum = (partial(apply, name) for name in ("abs", "eq", "maximum", "minimum"))

# Arithmetic


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise NotImplementedError
    return apply("truediv", x, y)


def _remainder(x: Any, y: Any) -> Value:
    """Only for `x % 1`, with which torch.distributions tests for whole numbers."""
    if isinstance(y, Value) or y != 1:
        raise NotImplementedError
    return x - apply("floor", x) if x.dtype.is_floating_point else constant(0)


def _pow(x: Any, power: Any) -> Value:
    if isinstance(power, Value) or power not in (0.5, -0.5, -1, -2, 1, 2, 3):
        if not any(getattr(each, "dtype", torch.float32).is_floating_point for each in (x, power)):
            raise NotImplementedError
        return apply("pow", x, power)
    size = sqrt(x) if abs(power) == 0.5 else math.prod([x] * (int(abs(power)) - 1), start=x)
    return size if power > 0 else 1 / size


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


def _on_booleans(op: str) -> Callable[..., Value]:
    """The bitwise operations of integers are left to torch."""

    def compute(x: Value, y: Any = True) -> Value:
        if x.dtype != torch.bool or getattr(y, "dtype", type(y)) not in (bool, torch.bool):
            raise NotImplementedError
        return apply(op, x, y)

    return compute


def _rounding(op: str) -> Callable[..., Value]:
    def compute(x: Value, decimals: int = 0) -> Value:
        if decimals or not x.dtype.is_floating_point:
            raise NotImplementedError
        return apply(op, x)

    return compute


# Activations


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-absolute(x)))


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, _scaled(x, scale), _scaled(apply("expm1", _scaled(x, input_scale)), alpha * scale))


def _elu_backward(
    g: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    below = x + alpha * scale if is_result else _scaled(exp(_scaled(x, input_scale)), alpha * scale)
    return g * where(x <= 0, _scaled(below, input_scale), scale)


def _gelu_gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """GELU is x times a gate. Returns the gate and its slope."""
    if approximate == "none":
        return 0.5 + 0.5 * apply("erf", x * math.sqrt(0.5)), exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = tanh(scale * (x + cubic * x * x * x))
    return 0.5 + 0.5 * t, (1 - t * t) * (0.5 * scale) * (1 + 3 * cubic * x * x)


def _gelu_backward(g: Value, x: Value, approximate: str = "none") -> Value:
    gate, slope = _gelu_gate(x, approximate)
    return g * (gate + x * slope)


def _silu_backward(g: Value, x: Value) -> Value:
    gate = _sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _mish_backward(g: Value, x: Value) -> Value:
    gate = tanh(_softplus(x))
    return g * (gate + x * _sigmoid(x) * (1 - gate * gate))


# Reductions and normalisation


def _sum(x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return x.to(dtype or x.dtype).sum(dim)


def _var(x: Value, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Value:
    centred = x - x.mean(dim)
    return (centred * centred).sum(dim) / max(0, x.count(dim) - (1 if correction is None else correction))


def _norm(x: Value, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if order not in (1, 2) or dtype:
        raise NotImplementedError
    return absolute(x).sum(dim) if order == 1 else sqrt((x * x).sum(dim))


def _argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first of equal maxima, or the first NaN."""
    if dim is None or not x.shape:
        x, dim = x.reshape((x.count(),)), 0
    is_best = equal(x, x.max(dim)) | apply("ne", x, x)
    return -where(is_best, -positions(x.shape, dim % len(x.shape)), -math.inf).max(dim)


def _max(x: Value, other: Any = None, keepdim: bool = False) -> Any:
    return x.max() if other is None else (x.max(other), _argmax(x, other))


def _min(x: Value, other: Any = None, keepdim: bool = False) -> Any:
    return -(-x).max() if other is None else (-(-x).max(other), _argmax(-x, other))


def _any(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool).to(torch.float32).sum(dim) > 0


def _all(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return equal(where(x, 0.0, 1.0).sum(dim), 0)


def _logsumexp(x: Value, dim: Any, keepdim: bool = False) -> Value:
    top = x.max(dim)
    top = where(absolute(top) < math.inf, top, 0)
    return log(exp(x - top).sum(dim)) + top


def _softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    weights = exp(x - x.max(dim))
    return weights / weights.sum(dim)


def _log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = x - x.max(dim)
    return shifted - log(exp(shifted).sum(dim))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _moments(x: Value, dims: Any) -> tuple[Value, Value]:
    mean = x.mean(dims)
    centred = x - mean
    return mean, (centred * centred).mean(dims)


def _through_normalization(g: Value, unit: Value, scale: Value, dims: Any) -> Value:
    """The gradient of x, given that of `unit`, which is x less its mean, times `scale`."""
    return (g - g.mean(dims) - unit * (g * unit).mean(dims)) * scale


def _layer_norm(x: Value, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    mean, variance = _moments(x, range(-len(shape), 0))
    scale = 1 / sqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _layer_norm_backward(
    g: Value, x: Value, shape: list, mean: Value, scale: Value, weight: Any, *_: Any
) -> Any:
    unit, samples = (x - mean) * scale, range(len(x.shape) - len(shape))
    to_x = _through_normalization(_affine(g, weight, None), unit, scale, range(-len(shape), 0))
    return (to_x, (g * unit).sum(samples), g.sum(samples)) if samples else (to_x, g * unit, g)


def _by_channel(x: Value, *vectors: Value | None) -> list[Any]:
    """The axes over which batch normalisation averages, and then each vector along the remaining one."""
    shape = (1, x.shape[1], *[1] * (len(x.shape) - 2))
    is_usable = [each is not None and each.count() > 0 for each in vectors]
    shaped = [
        each.reshape(shape) if each and usable else None
        for each, usable in zip(vectors, is_usable, strict=True)
    ]
    return [[0, *range(2, len(x.shape))], *shaped]


def _batch_norm(x: Value, *rest: Any) -> Any:
    """After ATen's three results come the new running mean and variance."""
    dims, weight, bias, running_mean, running_var = _by_channel(x, *rest[:4])
    training, momentum, eps = rest[4:]
    mean, variance = _moments(x, dims) if training else (running_mean, running_var)
    scale = 1 / sqrt(variance + eps)
    results = [_affine((x - mean) * scale, weight, bias), mean, scale]
    if training and running_mean is not None:
        unbiased = variance * (x.count(dims) / (x.count(dims) - 1))
        results += [
            old + momentum * (new - old) for old, new in ((running_mean, mean), (running_var, unbiased))
        ]
    return results


def _batch_norm_backward(g: Value, x: Value, *rest: Any) -> Any:
    dims, weight, running_mean, running_var, mean, scale = _by_channel(x, *rest[:5])
    training, eps, _ = rest[5:]
    if not training:
        mean, scale = running_mean, 1 / sqrt(running_var + eps)
    unit, factor = (x - mean) * scale, _affine(scale, weight, None)
    return (
        _through_normalization(g, unit, factor, dims) if training else g * factor,
        (g * unit).sum(dims),
        g.sum(dims),
    )


# Losses. ATen's `reduction` is 0 for none, 1 for the mean and 2 for the sum.


def _reduced(losses: Value, reduction: int) -> Value:
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses


def _through_reduction(g: Value, slopes: Value, reduction: int) -> Value:
    return slopes * (g / slopes.count() if reduction == 1 else g)


def _huber(x: Value, target: Value, reduction: int = 1, delta: float = 1.0) -> Value:
    size = absolute(x - target)
    return _reduced(where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), reduction)


def _huber_backward(g: Value, x: Value, target: Value, reduction: int, delta: float) -> Value:
    return _through_reduction(g, _clamp(x - target, -delta, delta), reduction)


def _binary_cross_entropy(
    x: Value, y: Value, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Value:
    if positive is not None:
        raise NotImplementedError
    return _reduced(_affine((1 - y) * x - _log_sigmoid(x), weight, None), reduction)


# Indexing and joining


def _matches(index: Value, size: int, dim: int) -> Value:
    """Whether each index is 0, 1, 2 and so on, along a new axis after `dim`."""
    if size > _LONGEST_SEARCH:
        raise NotImplementedError
    index = index.to(torch.float32).unsqueeze(dim + 1)
    return equal(index, positions((*index.shape[: dim + 1], size, *index.shape[dim + 2 :]), dim + 1))


def _spanning(x: Value, dim: int, index: Value, *others: Any) -> int:
    """Returns `dim` counted from the front, if the index covers `x` whole along the other axes."""
    dim %= max(1, len(x.shape))
    is_whole = x.shape[:dim] + x.shape[dim + 1 :] == index.shape[:dim] + index.shape[dim + 1 :]
    if not (x.shape and is_whole) or any(
        getattr(each, "shape", index.shape) != index.shape for each in others
    ):
        raise NotImplementedError
    return dim


def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim = _spanning(x, dim, index)
    return where(_matches(index, x.shape[dim], dim), x.unsqueeze(dim), 0).sum(dim + 1)


def _scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    dim = _spanning(x, dim, index, source)
    return x + where(_matches(index, x.shape[dim], dim), source.unsqueeze(dim + 1), 0).sum(dim).reshape(
        x.shape
    )


def _scatter(x: Value, dim: int, index: Value, source: Any, reduce: str | None = None) -> Value:
    dim = _spanning(x, dim, index, source)
    if reduce or index.shape[dim] > 1:
        raise NotImplementedError
    return where(equal(index.to(torch.float32), positions(x.shape, dim)), source, x)


def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    """An element's place is the number of those that come before it. The indices are seldom needed."""
    if len(x.shape) != 2 or dim % 2 != 1 or x.shape[1] < 3 or x.dtype != torch.float32:
        raise NotImplementedError
    keys = -x if descending else x
    own, other = keys.unsqueeze(2), keys.unsqueeze(1)
    is_earlier = positions(other.shape, 2) < positions(own.shape, 1)
    places = where((other < own) | (equal(other, own) & is_earlier), 1.0, 0.0).sum(2).reshape(x.shape)
    indices = where(_matches(places, x.shape[1], 1), positions(own.shape, 1), 0).max(1)
    values = Value("sort", [keys], x.shape, x.dtype)
    return -values if descending else values, indices


def _one_hot_rows(index: Value, size: int) -> Value:
    return _matches(index.reshape((index.count(),)), size, 0).to(torch.float32)


def _embedding(weight: Value, index: Value, *_: Any) -> Value:
    return product(_one_hot_rows(index, weight.shape[0]), weight)


def _embedding_backward(g: Value, index: Value, size: int, padding: int, by_frequency: bool) -> Value:
    if by_frequency:
        raise NotImplementedError
    columns = _one_hot_rows(where(equal(index, padding), -1, index), size).view(
        torch.t, (size, index.count())
    )
    return product(columns, g.reshape((index.count(), g.shape[-1])))


def _cat(parts: list[Value], dim: int = 0) -> Value:
    parts = [each for each in parts if each.count()]
    if len({each.dtype for each in parts}) != 1:
        raise NotImplementedError
    shape, dim = parts[0].shape, dim % len(parts[0].shape)
    *starts, total = accumulate((each.shape[dim] for each in parts), initial=0)
    views = [
        partial(torch.narrow, dim=dim, start=at, length=p.shape[dim])
        for at, p in zip(starts, parts, strict=True)
    ]
    return assemble(
        (*shape[:dim], total, *shape[dim + 1 :]), parts[0].dtype, list(zip(views, parts, strict=True))
    )


def _placed_among_zeros(view: Any) -> Callable[..., Value]:
    def compute(g: Value, shape: list[int], *place: Any) -> Value:
        zeros = (torch.detach, constant(0, g.dtype))
        return assemble(tuple(shape), g.dtype, [zeros, (lambda whole: view(whole, *place), g)])

    return compute


def _addmm(bias: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1) -> Value:
    result = _scaled(product(left, right), alpha)
    return result + _scaled(bias, beta) if beta else result


def _filled(number: float) -> Callable[..., Value]:
    return lambda *args, **options: constant(number)


def _number_at(place: int) -> Callable[..., Value]:
    def compute(*args: Any, dtype: Any = None, **options: Any) -> Value:
        return args[place] if isinstance(args[place], Value) else constant(args[place], torch.float64)

    return compute


_ZEROS = ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided")

OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*_ZEROS, "new_empty_strided"], _filled(0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _filled(1)),
    **dict.fromkeys(["scalar_tensor", "clone", "_to_copy"], _number_at(0)),
    **dict.fromkeys(["full", "full_like", "fill", "copy"], _number_at(1)),
    "new_full": _number_at(2),
    **{name: partial(apply, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "abs")},
    **{name: partial(apply, name) for name in ("sin", "cos", "maximum", "minimum", "where", "mul")},
    **{name: partial(apply, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "add": lambda x, y, alpha=1: apply("add", x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: apply("sub", x, _scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "div": _div,
    "remainder": _remainder,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _pow,
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: minimum(x, high),
    "sign": _sign,
    "sgn": _sign,
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "round": _rounding("roundeven"),
    "isnan": lambda x: apply("ne", x, x),
    "masked_fill": lambda x, mask, fill: where(mask, fill, x),
    "logical_and": lambda x, y: x.to(torch.bool) & y.to(torch.bool),
    "logical_or": lambda x, y: x.to(torch.bool) | y.to(torch.bool),
    "logical_not": lambda x: equal(x, False),
    "bitwise_and": _on_booleans("and_"),
    "bitwise_or": _on_booleans("or_"),
    "bitwise_not": _on_booleans("ne"),
    "relu": lambda x: maximum(x, 0),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: where(x > 0, g, g * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "_prelu_kernel_backward": lambda g, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, g * x)),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda g, x, low, high: where((x <= low) | (x >= high), 0, g),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: where(absolute(x) < 3, g / 6, 0),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "log_sigmoid": _log_sigmoid,
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x), exp(-absolute(x))),
    "log_sigmoid_backward": lambda g, x, buffer: g * _sigmoid(-x),
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, threshold: where(x * beta > threshold, g, g * _sigmoid(x * beta)),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "elu_backward": _elu_backward,
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": _silu_backward,
    "mish": lambda x: x * tanh(_softplus(x)),
    "mish_backward": _mish_backward,
    "sum": _sum,
    "mean": lambda x, dim=None, keepdim=False, dtype=None: x.to(dtype or x.dtype).mean(dim),
    "var": _var,
    "std": lambda *args, **options: sqrt(_var(*args, **options)),
    "linalg_vector_norm": _norm,
    "max": _max,
    "min": _min,
    "amax": lambda x, dim=None, keepdim=False: x.max(dim),
    "amin": lambda x, dim=None, keepdim=False: -(-x).max(dim),
    "argmax": _argmax,
    "argmin": lambda x, dim=None, keepdim=False: _argmax(-x, dim),
    "any": _any,
    "all": _all,
    "_is_all_true": _all,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda g, y, dim, dtype: y * (g - (g * y).sum(dim)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, y, dim, dtype: g - exp(y) * g.sum(dim),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "mse_loss": lambda x, y, reduction=1: _reduced(_pow(x - y, 2), reduction),
    "mse_loss_backward": lambda g, x, y, reduction: _through_reduction(g, 2 * (x - y), reduction),
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
    "smooth_l1_loss": lambda x, y, reduction=1, beta=1.0: _huber(x, y, reduction, beta) / beta,
    "smooth_l1_loss_backward": lambda g, x, y, reduction, beta: _huber_backward(
        g / beta, x, y, reduction, beta
    ),
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "mm": product,
    "bmm": product,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "dot": lambda x, y: (x * y).sum(),
    "mv": lambda x, y: (x * y).sum(1),
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "sort": _sort,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "cat": _cat,
    "stack": lambda parts, dim=0: _cat([each.unsqueeze(dim % (len(each.shape) + 1)) for each in parts], dim),
    "slice_backward": _placed_among_zeros(torch.ops.aten.slice.Tensor),
    "select_backward": _placed_among_zeros(torch.ops.aten.select.int),
}


def index_is_valid(name: str, args: Any) -> Value | None:
    """The check of bounds that torch would make, for an operation that takes an index."""
    if name not in ("gather", "scatter", "scatter_add", "embedding"):
        return None
    index, size = (args[1], args[0].shape[0]) if name == "embedding" else (args[2], args[0].shape[args[1]])
    return _all((index >= 0) & (index < size))
