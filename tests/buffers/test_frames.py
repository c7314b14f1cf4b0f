"""A buffer of compressed frames beside SB3's own."""

import pickle
import tracemalloc

import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from rlframe.buffers.frames import FrameArray, FrameCodec
from rlframe.buffers.rows import bytes_in_use, codecs_for, codecs_in, row_arrays, storing_frames


def films(lengths, depth, **kwargs):
    env = DummyVecEnv([lambda each=each: toys.Film(length=each, discrete=True, **kwargs) for each in lengths])
    env = VecFrameStack(env, depth) if depth > 1 else env
    shape = kwargs["shape"]
    return VecTransposeImage(env) if len(shape) == 3 and shape[2] * depth < shape[0] else env


def with_frames(buffer_class, capacity, env, **kwargs):
    with storing_frames(codecs_for(env, 0), lambda _: True):
        return plain(buffer_class, capacity, env, **kwargs)


def plain(buffer_class, capacity, env, **kwargs):
    return buffer_class(capacity, env.observation_space, env.action_space, n_envs=env.num_envs, **kwargs)


def collect(env, steps, *buffers):
    """As SB3 does. Yields after each step."""
    env.seed(0)
    observations = env.reset()
    for step in range(steps):
        actions = np.full(env.num_envs, step % 3)
        following, rewards, dones, infos = env.step(actions)
        last = pickle.loads(pickle.dumps(following))
        for index in np.flatnonzero(dones):
            ending = infos[index]["terminal_observation"]
            for key, part in ending.items() if isinstance(ending, dict) else [(slice(None), ending)]:
                last[key][index] = part
        for buffer in buffers:
            buffer.add(observations, last, actions, rewards, dones, infos)
        observations = following
        yield


def batch(buffer, seed):
    np.random.seed(seed)
    fields = [field for field in buffer.sample(9) if field is not None]
    tensors = [part for field in fields for part in (field.values() if isinstance(field, dict) else [field])]
    return [(each.shape, each.stride(), each.dtype, each.numpy().tobytes()) for each in tensors]


KINDS = {
    "one step": (ReplayBuffer, {}),
    "n steps": (NStepReplayBuffer, {"n_steps": 3}),
    "dict": (DictReplayBuffer, {}),
    "lean": (ReplayBuffer, {"optimize_memory_usage": True, "handle_timeout_termination": False}),
}


@settings(max_examples=80)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    depth=st.integers(1, 5),
    rows=st.integers(2, 12),
    shape=st.sampled_from([(16, 17, 1), (16, 17, 3), (2, 9, 8), (7, 7, 3), (6, 5)]),
    kind=st.sampled_from(list(KINDS)),
    is_noise=st.booleans(),
)
def test_batches_are_those_of_sb3_bit_for_bit(lengths, depth, rows, shape, kind, is_noise):
    env = films(lengths, depth, shape=shape, with_vector=kind == "dict", is_noise=is_noise)
    buffer_class, kwargs = KINDS[kind]
    ours, theirs = (make(buffer_class, rows * len(lengths), env, **kwargs) for make in (with_frames, plain))
    assert type(ours) is buffer_class and codecs_in(ours) and not codecs_in(theirs)
    for step, _ in enumerate(collect(env, 20, ours, theirs)):
        assert batch(ours, step) == batch(theirs, step)
    arrays = row_arrays(ours).values()
    held = {id(frame) for each in arrays if isinstance(each, FrameArray) for frame in each.frames.flat}
    starts = ours.dones.sum() + len(lengths)  # each has a first frame, and zeros before it
    colours = 3 if shape == (16, 17, 3) and depth == 1 else 1
    assert len(held) <= colours * ((rows + depth) * len(lengths) + 2 * starts)


@pytest.mark.parametrize(("is_noise", "most"), [(True, 1.03), (False, 0.06)])
def test_noise_costs_one_frame_a_transition_and_the_estimate_is_close(is_noise, most):
    env = films([10**6] * 2, 4, shape=(84, 84, 1), is_noise=is_noise)
    tracemalloc.start()
    buffer = with_frames(ReplayBuffer, 1_000, env)
    list(collect(env, 700, buffer))
    estimate, before = bytes_in_use(buffer), tracemalloc.get_traced_memory()[0]
    buffer.observations.frames = buffer.next_observations.frames = None
    used = before - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < most * 1_000 * 84 * 84
    assert estimate - 20 * 1_000 == pytest.approx(used, rel=0.15)  # less the actions, rewards and flags


def test_an_envs_own_stack_shares_its_frames():
    stacked = DummyVecEnv(
        [lambda: toys.gym.wrappers.FrameStackObservation(toys.Film((40, 40), length=99), 4)]
    )
    stacked.action_space = stacked.envs[0].unwrapped.action_space = toys.spaces.Discrete(3)
    buffer = with_frames(ReplayBuffer, 20, stacked)
    list(collect(stacked, 20, buffer))
    assert len({id(frame) for frame in buffer.observations.frames.flat}) <= 21


SHAPE = (4, 3, 2, 5, 6)
FANCY = [
    np.s_[[0, 2], [1, 1]],
    np.s_[[0, 2], 1, :],
    np.s_[:, [2, 0], :, 1],
    np.s_[[3, 1], :, 0],
    np.s_[np.array([True, False, True, True])],
    np.s_[np.eye(4, 3, dtype=bool)],
    np.s_[np.array([[0], [1]]), [0, 1, 2], 1:],
    np.s_[np.array([], int)],
    np.s_[[0, 2], [1, 1], -1],
    np.s_[[0, 2], 1, ..., 3],
    np.s_[np.eye(4, 3, dtype=bool), ..., 0],
    np.s_[..., [1, 2]],
    np.s_[..., np.eye(5, 6, dtype=bool)],
]


@settings(max_examples=150)
@given(basic_indices(SHAPE, allow_newaxis=True) | st.sampled_from(FANCY), st.sampled_from([0, 2]))
def test_any_index_reads_and_writes_as_in_numpy(key, axis):
    expected = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    array = FrameArray.zeros(SHAPE[:2], FrameCodec(SHAPE[2:], expected.dtype, 2, axis))
    array[:] = expected
    assert np.array_equal(array[key], expected[key])
    array[key] = expected[key] = expected[key] // 2
    assert np.array_equal(array, expected)


def test_it_passes_for_an_array_and_a_lost_write_is_an_error():
    array = FrameArray.zeros((3, 1), FrameCodec((2, 4, 4), np.dtype(np.uint8), 2))
    array[1] = 6
    assert (array.mean(), (array / 2).max(), type(pickle.loads(pickle.dumps(array)))) == (2, 3, np.ndarray)
    with pytest.raises(ValueError, match="read-only"):
        array[1][0] = 1
