"""A trace freezes nothing: each Python value is an input, is guarded, or sends the call to torch."""

import dataclasses
import functools
import itertools
import logging
import math
import random
import re
import signal
import sys
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compiling import assert_like_torch, compiled, count_traces
from omegaconf import OmegaConf
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from torch import nn

from rlframe.engine import operations

X = torch.linspace(-1, 2, 12).view(4, 3)
SCALE = 1.0
SETTINGS = {"scale": 1.0}


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class State:
    shared = 1.0

    def __init__(self):
        self.n, self.scale, self.pair, self.items = 0, 1.0, (1.0, 2.0), [1.0, 2.0]
        self.nested, self.slotted = SimpleNamespace(inner={"scale": 1.0}), Slotted()
        self.array, self.tensor, self.recent = np.ones(3, np.float32), torch.ones(3), deque([1.0], maxlen=2)
        self.schedule, self.config = (
            FloatSchedule(LinearSchedule(1, 0.1, 0.5)),
            OmegaConf.create({"scale": 1.0, "same": "${scale}"}),
        )
        self.layer, self.log, self.counter = nn.Linear(3, 3), [], itertools.count()
        self.settings = SimpleNamespace(scale=1.0)
        self.generator = np.random.default_rng(0)

    @property
    def doubled(self):
        return 2 * self.scale

    def __deepcopy__(self, memo):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        return State()


def change_numbers(state, n):
    global SCALE
    state.n, value = n, 1 + n / 7
    SCALE = SETTINGS["scale"] = State.shared = state.scale = state.items[1] = state.nested.inner["scale"] = (
        value
    )
    state.slotted.scale = state.settings.scale = value
    state.pair, state.tensor = (value, 2.0), torch.full((3,), value)


def scaled(state, x, factor):
    return x * state.scale * factor


INPUTS = {
    "attribute": lambda s, x: s.scale * x + x / s.scale - (s.scale - x) + s.scale / (x + 5),
    "global": lambda s, x: x * SCALE * SETTINGS["scale"],
    "class attribute": lambda s, x: x * State.shared * type(s).shared,
    "property": lambda s, x: x * s.doubled,
    "containers": lambda s, x: x * s.pair[0] * s.items[1] * s.nested.inner["scale"],
    "computed name": lambda s, x: x * getattr(s, "sca" + "le"[: len(x)]),
    "partial": lambda s, x: functools.partial(scaled, s, factor=2)(x),
    "schedule": lambda s, x: x * s.schedule(1 - s.n / 30),
    "math": lambda s, x: x * math.cos(math.pi * s.n / 30) * float(min(1, s.n / 9)) * int(s.n / 2),
    "NumPy": lambda s, x: x * np.exp(-s.n / 9) * np.clip(s.scale, 1.5, 2) * np.interp(s.n, [0, 20], [1, 0]),
    "branch": lambda s, x: x * 2 if s.n % 3 == 0 and isinstance(s.n, int) else x + 1,
    "bounds": lambda s, x: x.clamp(-s.scale / 9, s.scale) + torch.where(x > s.scale - 1, x, s.scale),
    "made a tensor": lambda s, x: x * torch.tensor(s.scale) + torch.add(x, x, alpha=s.scale),
    "whole config": lambda s, x: x * dataclasses.asdict(s.slotted)["scale"] * sum(vars(s.settings).values()),
    "mixed bounds and draws": lambda s, x: (
        x.clamp(0, s.scale) + torch.full_like(x, s.scale).normal_(0, s.scale)
    ),
    "powers": lambda s, x: x.abs() ** s.scale + s.scale ** x.detach() + torch.lerp(x, x * x, s.scale),
    "tensor": lambda s, x: x * s.tensor,
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_number_that_changes_at_every_call_becomes_an_input(name, monkeypatch):
    traces = count_traces(monkeypatch)
    assert_like_torch(lambda s, x: {0: INPUTS[name](s, x)}, State(), X, calls=30, between=change_numbers)
    assert len(traces) <= 4


def patch_the_class(state, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x + 1)


GUARDED = {
    "array": (lambda s, x: x * torch.tensor(s.array), lambda s, _: s.array.fill(3)),
    "deque": (lambda s, x: x * sum(s.recent), lambda s, _: s.recent.append(4.0)),
    "list": (lambda s, x: x * sum(s.items), lambda s, _: s.items.append(4.0)),
    "slots": (lambda s, x: x * s.slotted.scale, lambda s, _: setattr(s.slotted, "scale", 3.0)),
    "config": (lambda s, x: x * s.config.same, lambda s, _: setattr(s.config, "scale", 3.0)),
    "new attribute": (lambda s, x: x * getattr(s, "late", 1), lambda s, _: setattr(s, "late", 3)),
    "size": (lambda s, x: x[: s.n + 1], lambda s, _: setattr(s, "n", 2)),
    "layer": (lambda s, x: s.layer(x), lambda s, _: setattr(s, "layer", nn.Tanh())),
    "weight": (lambda s, x: s.layer(x), lambda s, _: setattr(s.layer.weight, "data", torch.eye(3))),
    "hook": (lambda s, x: s.layer(x), lambda s, _: s.layer.register_forward_hook(lambda m, i, out: out * 2)),
    "class": (lambda s, x: s.layer(x), patch_the_class),
    "torch": (
        lambda s, x: torch.tanh(x),
        lambda s, monkeypatch: monkeypatch.setattr(torch, "tanh", torch.exp),
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_any_other_change_leads_to_a_new_trace(name, monkeypatch):
    read, change = GUARDED[name]

    def between(state, n):
        if n == 0:
            monkeypatch.undo()
        elif n == 2:
            change(state, monkeypatch)

    assert_like_torch(lambda s, x: {0: read(s, x)}, State(), X, calls=4, between=between)


def test_a_variable_of_an_enclosing_function_is_followed():
    scale = 1.0
    function = compiled(lambda x: {0: (x * scale).sum()})
    for scale in (1.0, 2.0, 3.0):
        assert function(X)[0] == pytest.approx(6 * scale)


def counts(state, x):
    state.n += 1
    return x * state.n


def keeps(state, x):
    state.kept = x * state.tensor
    return state.kept


def fills(state, x):
    state.array += 1
    return x * float(state.array[0])


IN_TORCH = {
    "changes State.n": counts,
    "changes State.kept": keeps,
    "changes State.array": fills,
    "changes State.log": lambda s, x: s.log.append(1) or x * len(s.log),
    "uses the iterator State.counter": lambda s, x: x * next(s.counter),
    "draws from State.generator": lambda s, x: x * s.generator.normal(),
    "draws from (numpy.)?random": lambda s, x: x * np.random.rand(),
    "draws from random": lambda s, x: x * random.random(),
    "saves or sets the state of a random generator": lambda s, x: x + torch.get_rng_state()[0],
    "draws from a new generator": lambda s, x: torch.randn(3, generator=torch.Generator()),
    "calls time": lambda s, x: x * (time.time() > 0),
    "calls print": lambda s, x: print(end="") or x,
    r"calls \.tolist": lambda s, x: x * x.tolist()[0][0],
    "turns a tensor into a Python number": lambda s, x: x * x.mean().item(),
    "branches on a tensor's value": lambda s, x: x if torch.randn(()) > 0 else -x,
    "makes a tensor whose size depends on the data": lambda s, x: x[torch.randn(4) > 0].sum(),
}


@pytest.mark.parametrize("reason", IN_TORCH)
def test_side_effects_and_branches_on_data_run_in_torch_once_for_each_call(reason):
    heard = []
    step = IN_TORCH[reason]
    assert_like_torch(
        lambda s, x: {0: step(s, x)}, State(), X, calls=5, on_fallback=lambda _, r: heard.append(r)
    )
    assert re.match(rf"test_python_values.py:\d+ {reason}.*\. \w+", heard[0])


def test_a_number_gives_the_same_bits_as_a_constant_and_as_an_input():
    """A resumed run meets as a constant what the uninterrupted one has seen change."""

    def step(x):
        x = x.clone().requires_grad_()
        c = state.scale
        out = (
            x.abs() ** c
            + c**x
            + torch.lerp(x, x * x, c)
            + x.clamp(0, c) / c
            + torch.empty(4, 3).normal_(0, c)
        )
        return {"out": out, "gradient": torch.autograd.grad(out.square().sum(), x)[0]}

    state, outcomes = State(), []
    for values in ([0.1, 0.2, 0.37], [0.37]):
        function = compiled(step)
        for state.scale in values:
            torch.manual_seed(0)
            results = function(X)
        outcomes.append(results)
    assert all(np.array_equal(outcomes[0][key], outcomes[1][key]) for key in results)


def test_nested_results_and_writes_to_an_argument_follow_each_call():
    function = compiled(lambda x: {"parts": [(x.mul_(2).sum(), {"first": x[0]})]})
    x = X.clone()
    for scale in (2, 4):
        ((total, rest),) = function(x)["parts"]
        assert total == pytest.approx(6 * scale) and torch.equal(x, scale * X) and rest["first"][0] == -scale


def test_a_cached_helper_gives_a_constant():
    support = functools.cache(lambda size: torch.linspace(0, 1, size).exp())
    assert_like_torch(
        lambda s, x: {0: x * support(3)}, None, X, calls=2, between=lambda *_: support.cache_clear()
    )


def test_a_gradient_from_the_call_before_can_be_read():
    def step(layer, x):
        last = 0 if layer.weight.grad is None else layer.weight.grad.norm()
        layer.optimizer.zero_grad()
        layer(x).square().sum().backward()
        layer.optimizer.step()
        return {"last": last}

    layer = nn.Linear(3, 3)
    layer.optimizer = torch.optim.Adam(layer.parameters())
    assert_like_torch(step, layer, X, calls=3)


def test_logging_is_a_side_effect(caplog):
    function = compiled(lambda x: logging.getLogger("mine").error("seen") or {}, on_fallback=lambda *_: None)
    for _ in range(3):
        function(X)
    assert caplog.messages == ["seen"] * 3


def test_what_cannot_be_an_input_and_keeps_changing_goes_to_torch_for_good(monkeypatch):
    traces, heard = count_traces(monkeypatch), []
    assert_like_torch(
        lambda s, x: {0: x * torch.tensor(s.array)},
        State(),
        X,
        calls=60,
        between=lambda state, n: state.array.fill(n),
        on_fallback=lambda _, reason: heard.append(reason),
    )
    assert len(traces) < 20 and len(heard) == 1 and "State.array, which changes all the time" in heard[0]


def test_an_error_in_the_traced_code_comes_from_torch_with_its_traceback():
    def step(x):
        state.tensor += 1
        return {0: x @ x}

    state = State()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        compiled(step)(X)
    assert caught.traceback[-1].name == "step" and state.tensor.tolist() == [2, 2, 2]


def test_a_wrong_kernel_is_caught_before_its_first_use(monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, "tanh_backward", lambda g, y: g)
    heard, layer = [], nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def step(layer, x):
        layer.zero_grad()
        layer(3 * x).sum().backward()
        return {}

    assert_like_torch(step, layer, X, on_fallback=lambda _, reason: heard.append(reason))
    assert heard == ["its compiled form does not agree with autograd"]


def test_a_signal_during_a_trace_is_neither_lost_nor_a_side_effect():
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)

    received = []
    previous = signal.signal(signal.SIGALRM, lambda *_: received.append(sys.getprofile()))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        network = nn.Sequential(*[nn.Linear(3, 3) for _ in range(30)])
        compiled(lambda x: {0: Doubles.apply(network(x))})(X)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert any(received)
