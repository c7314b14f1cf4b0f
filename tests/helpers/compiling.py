"""Comparing a compiled function with the same function in torch."""

import copy

import numpy as np
import pytest
import torch

from rlframe.engine.compiled import Compiled, Compiler
from rlframe.engine.context import for_python
from rlframe.engine.threads import Team


def compiled(function, threads=1, on_fallback=lambda name, reason: pytest.fail(reason)):
    return Compiled(Compiler(Team(threads), on_fallback=on_fallback), "function", function)


def assert_close(found, expected, tolerance=2e-4):
    """Errors count relative to the largest number of each result."""
    assert found.keys() == expected.keys()
    for key, wanted in expected.items():
        wanted = np.asarray(for_python(wanted), float)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        actual = np.asarray(for_python(found[key]), float)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * scale + 2e-6, err_msg=str(key))


def assert_like_torch(step, state, *args, calls=1, between=None, tolerance=2e-4, **options):
    """Calls `step(state, *args)` in torch and compiled, each on its own copy of the state.

    Returns the compiled function. `between(state, n)` runs before each call.
    """
    outcomes, function = [], None
    for is_compiled in (False, True):
        own = copy.deepcopy(state)

        def call(*args, own=own):
            return step(own, *args)

        function = compiled(call, **options) if is_compiled else call
        torch.manual_seed(0)
        outcome = {}
        for n in range(calls):
            if between:
                between(own, n)
            outcome |= {(n, key): copy.copy(for_python(each)) for key, each in function(*args).items()}
        if isinstance(own, torch.nn.Module):
            outcome |= own.state_dict()
        outcomes.append(outcome | {"next draw": torch.rand(1)})
    assert_close(outcomes[1], outcomes[0], tolerance)
    return function


def count_traces(monkeypatch):
    """Returns a list that gets an item for each trace from now on."""
    traces, original = [], Compiled._trace
    monkeypatch.setattr(Compiled, "_trace", lambda *args: traces.append(1) or original(*args))
    return traces
