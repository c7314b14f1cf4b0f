"""Holds the compiled kernels to torch and NumPy, and tries their cache."""

import ctypes
import os
import platform
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch as th
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from rlframe.algos.fast.batches import _draw
from rlframe.algos.fast.mlp import Mlp, matrix
from rlframe.algos.fast.weights import FlatWeights, parameters_of, stacks_of
from rlframe.engine import ops
from rlframe.engine.plans import Plan, Team

TEAMS = {threads: Team(threads) for threads in (1, 3)}


def passes(sizes, samples, activation, threads=1):
    """What the kernels give and what autograd gives, for one network and batch."""
    th.manual_seed(samples)
    layers = [part for size in pairwise(sizes) for part in (nn.Linear(*size), activation())]
    module = nn.Sequential(*layers[:-1])
    stacks = stacks_of(module)
    weights = FlatWeights(parameters_of(stacks))
    weights.gradients[:] = np.nan
    inputs, gradient = th.randn(samples, sizes[0], requires_grad=True), th.randn(samples, sizes[-1])
    outputs = module(inputs)
    outputs.backward(gradient)

    network = Mlp(weights.layers(stacks), matrix(sizes[0], samples), samples)
    network.inputs[:, :samples] = inputs.detach().numpy().T
    network.output_gradient[:, :samples] = gradient.numpy().T
    input_gradient = matrix(min(sizes[0], 3), samples)
    Plan(
        TEAMS[threads], network.forward(), network.backward(input_gradient), network.weight_gradients()
    ).run()
    actual = [
        network.outputs[:, :samples].T,
        input_gradient[:, :samples].T,
        *weights.split(weights.gradients),
    ]
    expected = [outputs.detach(), inputs.grad[:, -3:], *(each.grad for each in weights.parameters)]
    return [np.array(each.tolist()) for each in actual], [each.numpy() for each in expected]


@given(
    sizes=st.lists(st.integers(1, 210), min_size=2, max_size=4),
    samples=st.integers(1, 150),
    activation=st.sampled_from([nn.ReLU, nn.Tanh]),
)
@example(sizes=[23, 400, 300, 1], samples=256, activation=nn.Tanh)
@example(sizes=[1, 1], samples=1, activation=nn.ReLU)
@settings(max_examples=40)
def test_any_network_and_batch_match_autograd_on_any_number_of_threads(sizes, samples, activation):
    actual, expected = passes(sizes, samples, activation)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * max(np.abs(theirs).max(), 0.1))
    for alone, shared in zip(actual, passes(sizes, samples, activation, threads=3)[0], strict=True):
        assert np.array_equal(alone, shared)


@given(rows=st.integers(1, 20), columns=st.integers(1, 80), depth=st.integers(1, 200), add=st.booleans())
def test_a_product_writes_nothing_outside_its_corner(rows, columns, depth, add):
    chance = np.random.default_rng(rows)
    whole, left, right = ops.zeros(22, 112), ops.zeros(rows, depth), ops.zeros(depth, 80)
    for array in (whole, left, right):
        array[:] = chance.integers(-4, 5, array.shape)  # so that every sum is exact
    expected, corner = whole.copy(), np.s_[1 : rows + 1, 3 : columns + 3]
    expected[corner] = left @ right[:, :columns] + add * whole[corner]
    Plan(TEAMS[1], [ops.product(whole[corner], left, right[:, :columns], add=add)]).run()
    assert np.array_equal(whole, expected)


def test_tanh_is_as_close_as_it_says_and_keeps_nan():
    points = np.float32([[*np.linspace(-12, 12, 200_001), 1e-30, np.inf, -np.inf, np.nan]])
    values = points.copy()
    Plan(TEAMS[1], [[ops.tanh(values)]]).run()
    np.testing.assert_allclose(values, np.tanh(points.astype(np.float64)), rtol=4e-7)
    assert np.nanmax(np.abs(values)) <= 1


@given(rows=st.integers(1, 70_000), envs=st.integers(1, 9))
def test_a_batch_has_the_rows_that_numpy_would_draw(rows, envs):
    np.random.seed(rows)
    expected = np.random.randint(0, rows, 20) * envs + np.random.randint(0, envs, 20), np.random.rand()
    np.random.seed(rows)
    interface, cells, stored = (
        np.random.get_bit_generator().ctypes,
        np.zeros(20, np.int64),
        ops.zeros(rows, envs),
    )
    source = ctypes.cast(interface.next_uint32, ctypes.c_void_p).value, interface.state_address
    _draw(*source, rows, stored, stored, stored, 0.9, cells, ops.zeros(20), ops.zeros(20))
    assert (cells.tolist(), np.random.rand()) == (expected[0].tolist(), expected[1])


CHILD = """
import logging, os, random, sys
import numpy as np, stable_baselines3
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
sys.path.insert(0, sys.argv[1])
random.seed(0), np.random.seed(0)
import test_kernels as here
from rlframe.engine import simd
assert (random.random(), np.random.rand()) == (0.8444218515250481, 0.5488135039273248)
for activation in (here.nn.ReLU, here.nn.Tanh):
    for ours, theirs in zip(*here.passes([19, 150, 67, 5], 101, activation)):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
print("lanes", simd.LANES, flush=True)
os._exit(0)
"""


def child(cache, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), **variables}
    command = [sys.executable, "-c", CHILD, Path(__file__).parent]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outputs_of(*children):
    outputs = [each.communicate()[0] for each in children]
    assert all(each.returncode == 0 for each in children), outputs
    return outputs


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_jobs_that_start_at_once_on_different_processors_share_one_cache(tmp_path):
    plain = {"NUMBA_CPU_NAME": "generic"}
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    first = outputs_of(child(tmp_path, **plain), child(tmp_path, **plain), child(tmp_path, **avx2))
    assert [text.split()[-1] for text in first] == ["4", "4", "8"]
    assert first[2].count("Compiling the fast engine") == 1
    assert outputs_of(child(tmp_path, **plain), child(tmp_path, **avx2)) == ["lanes 4\n", "lanes 8\n"]
    assert not list(Path(ops.__file__).parent.parent.rglob("*.nbi"))  # so the install may be read-only

    damaged = list(tmp_path.rglob("*_polyak*.nbc"))
    for file in damaged:
        file.write_bytes(file.read_bytes()[:100])
    assert damaged and "lanes 8" in outputs_of(child(tmp_path, **avx2))[0]


@pytest.mark.slow
def test_without_a_place_for_the_cache_it_compiles_and_says_how_to_keep_it(tmp_path):
    (tmp_path / "file").touch()
    assert "Set NUMBA_CACHE_DIR" in outputs_of(child(tmp_path / "file"))[0]
