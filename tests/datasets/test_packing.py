"""Any episodes, laid into any env count and capacity, mean what they meant in a plain list."""

from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage
from toys import PictureWalk, Walk

from rlframe import Transitions
from rlframe.buffers.rows import row_arrays
from rlframe.datasets.dataset import dataset_of
from rlframe.datasets.filling import EnvSpaces, fill, pack, preprocess
from rlframe.datasets.sb3 import RingBuffer

OBSERVATIONS, ACTIONS = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(0, 4, (1,))
GAMMA = 0.9

EPISODES = st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=9)
ENV_COUNTS = st.integers(1, 7)


def plain_list(episodes):
    """(observation, action, reward, next observation, terminated, is last). Observations name the step."""
    return [
        (
            100 * number + t,
            t % 5,
            (7 * number + t) % 11,
            100 * number + t + 1,
            terminated and t == n - 1,
            t == n - 1,
        )
        for number, (n, terminated) in enumerate(episodes)
        for t in range(n)
    ]


def dataset_from(steps):
    transitions = Transitions()
    for observation, action, reward, following, terminated, is_last in steps:
        transitions.add([observation], [action], reward, [following], terminated, is_last and not terminated)
    dataset = dataset_of(transitions.arrays(), {})
    preprocess(dataset, EnvSpaces(OBSERVATIONS, OBSERVATIONS, ACTIONS))
    return dataset


def filled(dataset, n_envs, rows, n_steps=1, whole=True):
    buffer = NStepReplayBuffer(
        rows * n_envs, OBSERVATIONS, ACTIONS, "cpu", n_envs, n_steps=n_steps, gamma=GAMMA
    )
    packing = pack(dataset.breaks, n_envs, rows, whole_episodes=whole)
    fill(buffer, dataset, packing)
    return buffer, packing


def target(steps, first, n_steps):
    total = 0
    for taken, (_, _, reward, following, terminated, is_last) in enumerate(steps[first:], 1):
        total += GAMMA ** (taken - 1) * reward
        if is_last or taken == n_steps:
            return steps[first][1], round(total, 2), following, terminated, round(GAMMA**taken, 3)
    raise AssertionError("the list ends inside an episode")


def sampled_targets(buffer):
    """What SB3's own sampler gives for every cell."""
    rows, envs = np.indices((buffer.size(), buffer.n_envs)).reshape(2, -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np.random, "randint", lambda *args, **kwargs: envs)
        batch = buffer._get_samples(rows)
    fields = (
        batch.observations,
        batch.actions,
        batch.rewards,
        batch.next_observations,
        batch.dones,
        batch.discounts,
    )
    return [
        (observation, (2 * action + 2, round(total, 2), following, done, round(discount, 3)))
        for observation, action, total, following, done, discount in zip(
            *(field.ravel().tolist() for field in fields), strict=True
        )
    ]


@given(EPISODES, ENV_COUNTS, st.integers(0, 14), st.integers(1, 3), st.booleans())
def test_any_capacity_gives_back_the_transitions_and_valid_targets(episodes, n_envs, spare, n_steps, whole):
    steps = plain_list(episodes)
    buffer, packing = filled(dataset_from(steps), n_envs, -(-len(steps) // n_envs) + spare, n_steps, whole)
    found, row_of = sampled_targets(buffer), {step[0]: row for row, step in enumerate(steps)}

    assert {observation for observation, _ in found} == row_of.keys()
    assert len(found) == len(steps) + packing.repeats
    assert packing.cuts < n_envs and (whole or packing.repeats < n_envs)
    shortened = 0
    for observation, sampled in found:
        horizons = [target(steps, row_of[observation], n) for n in range(1, n_steps + 1)]
        assert sampled in horizons
        shortened += sampled != horizons[-1]
    assert shortened <= packing.cuts * (n_steps - 1) + (0 if whole else packing.repeats)


@given(EPISODES, ENV_COUNTS, st.integers(0, 3), st.integers(1, 3))
def test_room_for_one_more_episode_an_env_gives_exactly_the_same_targets(
    episodes, n_envs, live_rows, n_steps
):
    steps = plain_list(episodes)
    rows = len(steps) // n_envs + max(length for length, _ in episodes)
    buffer, packing = filled(dataset_from(steps), n_envs, rows + live_rows, n_steps)
    live = np.full((n_envs, 1), -1)
    for _ in range(live_rows):
        buffer.add(live, live, live, 1000 * np.ones(n_envs), np.zeros(n_envs), [{}] * n_envs)

    assert packing.cuts == 0
    assert {pair for pair in sampled_targets(buffer) if pair[0] != -1} == {
        (step[0], target(steps, row, n_steps)) for row, step in enumerate(steps)
    }


def collected(dones, n_envs, rows):
    """A buffer that live envs filled. An observation is its place in the order of collection."""
    buffer = ReplayBuffer(rows * n_envs, OBSERVATIONS, ACTIONS, "cpu", n_envs)
    for step, ends in enumerate(dones):
        now = (step * n_envs + np.arange(n_envs))[:, None]
        infos = [{"TimeLimit.truncated": end == "truncated"} for end in ends[:n_envs]]
        buffer.add(now, now + n_envs, now * 0, now[:, 0], [bool(end) for end in ends[:n_envs]], infos)
    return buffer


def dataset_of_buffer(buffer, newest=None):
    ring = RingBuffer(row_arrays(buffer), buffer.pos * buffer.full, buffer.size())
    return ring.into_dataset(buffer.action_space, True, newest)


ENDS = st.sampled_from([None, None, None, "terminated", "truncated"])
HISTORY = st.lists(st.lists(ENDS, min_size=7, max_size=7), min_size=1, max_size=20)


@given(HISTORY, ENV_COUNTS, st.integers(1, 25), ENV_COUNTS, st.integers(1, 25))
def test_relaying_keeps_the_newest_and_how_they_ended(history, old_envs, old_rows, new_envs, new_rows):
    old = collected(history, old_envs, old_rows)
    buffer, _ = filled(dataset_of_buffer(old, new_envs * new_rows), new_envs, new_rows, whole=False)
    total, kept = len(history) * old_envs, min(old.size() * old_envs, new_envs * new_rows)
    height = buffer.size()
    seen, following = buffer.observations[:height, :, 0], buffer.next_observations[:height, :, 0]

    assert set(seen.ravel()) == set(range(total - kept, total))
    assert (following == seen + old_envs).all()
    for place, terminal in zip(
        seen.ravel().astype(int), (buffer.dones - buffer.timeouts).ravel(), strict=False
    ):
        assert terminal == (history[place // old_envs][place % old_envs] == "terminated")
    assert ((following[:-1] == seen[1:]) | (buffer.dones[: height - 1] == 1)).all()
    assert buffer.dones[height - 1].all()


@given(HISTORY, ENV_COUNTS, st.integers(1, 25), st.booleans())
def test_resizing_alone_leaves_every_column_as_it_was(history, n_envs, rows, whole):
    dataset = dataset_of_buffer(collected(history, n_envs, 25), rows * n_envs)
    buffer = ReplayBuffer(rows * n_envs, OBSERVATIONS, ACTIONS, "cpu", n_envs)
    fill(buffer, dataset, pack(dataset.breaks, n_envs, rows, whole_episodes=whole), leave_open=True)

    direct = collected(history, n_envs, rows)
    for name, array in row_arrays(direct).items():
        assert (np.roll(array, -direct.pos * direct.full, axis=0) == row_arrays(buffer)[name]).all(), name


@given(EPISODES, ENV_COUNTS, st.integers(1, 14), st.booleans())
def test_her_is_indexed_as_its_own_add_would(episodes, n_envs, spare, leave_open):
    class AddedRowByRow(HerReplayBuffer):
        pass

    dataset = dataset_from(plain_list(episodes))
    dataset.columns["truncations"][:] = False
    for field in ("observations", "next_observations"):
        dataset.columns[f"{field}/achieved_goal"] = dataset.columns.pop(field)
    rows, space = -(-len(dataset) // n_envs) + spare, spaces.Dict(achieved_goal=OBSERVATIONS)
    packing = pack(dataset.breaks, n_envs, rows - 1, whole_episodes=True)
    ours, theirs = (
        kind(rows * n_envs, space, ACTIONS, None, "cpu", n_envs) for kind in (HerReplayBuffer, AddedRowByRow)
    )
    for buffer in (ours, theirs):
        fill(buffer, dataset, packing, leave_open=leave_open)

    for name in ("ep_start", "ep_length", "_current_ep_start", "dones", "timeouts", "actions", "pos"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name


def test_repeats_are_the_first_to_be_overwritten():
    dataset = dataset_from(plain_list([(9, True), (3, True)]))
    rows = pack(dataset.breaks, 2, None, whole_episodes=True).rows

    assert rows[:, 0].tolist() == list(range(9))
    assert rows[-3:, 1].tolist() == [9, 10, 11]
    assert Counter(rows.ravel().tolist()).keys() == set(range(12))


def test_one_endless_episode_is_cut_rather_than_copied_for_every_env():
    packing = pack(np.arange(50_000) == 49_999, 20, None, whole_episodes=True)

    assert (packing.cuts, packing.repeats) == (19, 0)


@pytest.mark.parametrize(("make", "depth"), [(Walk, 3), (PictureWalk, 1), (PictureWalk, 2)])
def test_raw_frames_are_stacked_and_transposed_as_the_vector_wrappers_do(make, depth):
    raw, stacked = DummyVecEnv([lambda: make(length=4)]), DummyVecEnv([lambda: make(length=4)])
    stacked = VecFrameStack(stacked, depth) if depth > 1 else stacked
    stacked = VecTransposeImage(stacked) if make is PictureWalk else stacked
    datasets = []
    for env in (raw, stacked):
        env.seed(0)
        transitions, observation = Transitions(), env.reset()[0]
        for _ in range(10):
            (following,), (reward,), (done,), (info,) = env.step(np.ones((1, 1)))
            transitions.add(
                observation, [1], reward, info.get("terminal_observation", following), False, done
            )
            observation = following
        datasets.append(dataset_of(transitions.arrays(), {}))

    preprocess(
        datasets[0], EnvSpaces(raw.observation_space, stacked.observation_space, raw.action_space, depth)
    )
    for name in ("observations", "next_observations"):
        assert np.array_equal(datasets[0].columns[name], datasets[1].columns[name])
