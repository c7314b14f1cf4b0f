"""Envs come back by evidence, or say why not. These tests need no learner."""

import ctypes
import json
import multiprocessing
import os
import pickle
import random
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ingredients import BEYOND_SNAPSHOTS, INGREDIENTS

from rlframe.config.schema import EnvSettings
from rlframe.envs import journal, restore
from rlframe.envs.factory import make_recipe
from rlframe.envs.pool import EnvPool
from rlframe.envs.restore import EnvRestorer
from rlframe.envs.seeding import GeneratorWatch, global_states, set_global_states
from rlframe.snapshot import Baseline


def in_new_process(function, *args, **kwargs):
    """Envs leave traces on classes and in modules."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*args, **kwargs)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        process.join()


def started(env, folder, mode, workers):
    pool = EnvPool(make_recipe(env), env.n, workers, seed=0)
    pool.seed(0)
    pool.reset()
    pool.journal.start(folder, mode)
    return closing(pool)


def play(pool, first, last):
    replies = []
    for step in range(first, last):
        pool.action_space.seed(step)
        np.random.normal(), random.random()  # as a learner draws between steps
        actions = np.array([pool.action_space.sample() for _ in range(pool.num_envs)])
        replies.append(journal.digest(pool.step(actions)[:3]))
    return replies


def live(env, folder, checkpoints, future=300, mode="auto", workers=0):
    """The state at the last checkpoint, and what the envs reply after it."""
    with started(env, folder, mode, workers) as pool:
        for first, last in zip([0, *checkpoints], checkpoints, strict=False):
            play(pool, first, last)
            state = pickle.dumps((pool.journal.state_dict(), global_states(), last))
        return state, play(pool, last, last + future)


def resumed(env, folder, state, mode, future=300, workers=0):
    saved, generators, step = pickle.loads(state)
    with started(env, folder, mode, workers) as pool:
        restorer = EnvRestorer(pool.journal, env.id, mode, folder, lambda: None)
        restored = restorer.restore(saved, folder, has_changed=False)
        set_global_states(generators)
        if restored.method == "reset":
            restorer.start_new_episodes(pool.reset)
        return restored, play(pool, step, step + future)


def mixed(*ingredients, n=2, length=17):
    return EnvSettings(
        id="ingredients.Mixed", n=n, kwargs={"ingredients": list(ingredients), "length": length}
    )


@pytest.fixture(scope="module", autouse=True)
def slow_imports():
    import pandas  # noqa: F401
    import scipy.stats  # noqa: F401


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(sorted(INGREDIENTS)), min_size=1, max_size=4),
    st.integers(1, 3),
    st.sampled_from([10, 17, 40]),
    st.lists(st.sampled_from([10, 20, 23, 40]), min_size=1, max_size=4),
)
def test_a_mix_of_ingredients_is_exact_and_never_differs_in_silence(ingredients, n, length, intervals):
    check_mix(ingredients, n, length, intervals)


def test_so_are_all_the_ingredients_at_once():
    check_mix(sorted(INGREDIENTS.keys() - BEYOND_SNAPSHOTS), 3, 10, [20, 20, 20])
    check_mix(sorted(INGREDIENTS), 2, 17, [23, 23, 23])


def check_mix(ingredients, n, length, intervals):
    env, future = mixed(*ingredients, n=n, length=length), 13 * length
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        state, expected = in_new_process(live, env, folder, np.cumsum(intervals).tolist(), future)
        restored, replies = in_new_process(resumed, env, folder, state, "auto", future)
        assert (restored.problems, replies) == ([], expected)
        assert restored.transitions == n * sum(intervals)

        restored, replies = in_new_process(resumed, env, folder, state, "snapshot", future)
        if BEYOND_SNAPSHOTS.isdisjoint(ingredients):
            assert (restored.method, restored.problems, replies) == ("snapshot", [], expected)
        else:
            assert "cannot hold" in restored.problems[0]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("HalfCheetah-v5", {"wrappers": ["ingredients.RandomMass"]}),
        ("LunarLander-v3", {}),
        pytest.param("Humanoid-v5", {}, marks=pytest.mark.slow),
        pytest.param("BipedalWalker-v3", {}, marks=pytest.mark.slow),
        pytest.param("ALE/Pong-v5", {"atari": True}, marks=pytest.mark.slow),
    ],
)
def test_a_simulator_comes_back_from_a_snapshot_many_times(env_id, options, tmp_path):
    """Small samples mislead: wrong methods have passed 6 of 6."""
    limit = 47 * (4 if "ALE" in env_id else 1)
    env = EnvSettings(**{"id": env_id, "n": 2, "kwargs": {"max_episode_steps": limit}} | options)
    with started(env, tmp_path, "snapshot", 0) as pool:
        for step in range(0, 20 * 23, 23):
            replies = play(pool, step, step + 23)
            if step:
                restored, again = resumed(env, tmp_path, state, "snapshot", 23)  # noqa: F821
                assert (restored.method, restored.problems, again) == ("snapshot", [], replies)
            state = pickle.dumps((pool.journal.state_dict(), global_states(), step + 23))  # noqa: F841


def test_the_way_back_stays_short_however_long_an_episode_is(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_KEPT_SECONDS", 0)
    env = mixed("Views", "ClassCounter", n=1, length=300)
    env = env.model_copy(update={"kwargs": env.kwargs | {"discrete": True}})
    state, expected = in_new_process(live, env, tmp_path, list(range(10, 590, 10)))
    restored, replies = in_new_process(resumed, env, tmp_path, state, "snapshot")
    assert (restored.problems, replies) == ([], expected)
    assert restored.transitions <= 30  # the stretch with the last reset, and the newest two


def test_auto_takes_the_snapshot_when_a_replay_is_slow_unless_it_is_in_doubt(tmp_path, monkeypatch):
    monkeypatch.setattr(restore, "_QUICK_SECONDS", 0)
    for ingredient, method in (("Views", "snapshot"), ("Yielding", "replay")):
        state, expected = in_new_process(live, mixed(ingredient), tmp_path, [40, 80])
        restored, replies = in_new_process(resumed, mixed(ingredient), tmp_path, state, "auto")
        assert (restored.method, restored.problems, replies) == (method, [], expected)


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [("REPLAY_LIMIT_SECONDS", 0, "would take over 0 s"), ("MOST_BYTES", {"auto": 999}, "had outgrown 999 B")],
)
def test_the_journal_of_the_whole_run_is_bounded(limit, value, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, limit, value)
    state, _ = in_new_process(live, mixed("Yielding"), tmp_path, [40, 80])
    assert list(tmp_path.iterdir()) == []
    (problem,) = in_new_process(resumed, mixed("Yielding"), tmp_path, state, "auto")[0].problems
    assert reason in problem and "ingredients[#0].levels (a generator)" in problem


def test_replays_that_are_cut_off_share_one_time_limit(tmp_path):
    state, _ = in_new_process(live, mixed("Yielding"), tmp_path, [40, 80])
    (tmp_path / "attempts.json").write_text(json.dumps([journal.REPLAY_LIMIT_SECONDS, False]))
    restored, _ = in_new_process(resumed, mixed("Yielding"), tmp_path, state, "auto")
    assert restored.method == "snapshot" and "over all attempts" in restored.problems[0]


def test_a_snapshot_that_crashes_the_process_is_not_tried_twice(tmp_path, monkeypatch):
    def reset(self, env):
        self.memory, self.handle = ctypes.pointer(ctypes.c_double()), (os.getpid(), env.episodes)

    def bonus(self, env, push):
        return 0.0 if self.handle[0] == os.getpid() else os._exit(139)

    monkeypatch.setattr("ingredients.Native.reset", reset)
    monkeypatch.setattr("ingredients.Native.bonus", bonus)
    resume = partial(in_new_process, resumed, mixed("Native"), tmp_path)
    state, _ = in_new_process(live, mixed("Native"), tmp_path, [40, 80])

    assert resume(state, "snapshot") is None
    restored, replies = resume(state, "snapshot")
    assert (
        restored.method == "reset" and "ended while it tried" in restored.problems[0] and len(replies) == 300
    )


def test_a_pointer_is_in_doubt_even_if_a_window_library_made_its_class():
    glfw = {"__name__": "glfw", "ctypes": ctypes}
    exec("Numbers = ctypes.c_double * 977; Pointer = ctypes.POINTER(Numbers)", glfw)
    simulator = SimpleNamespace(memory=glfw["Pointer"](glfw["Numbers"]()))
    assert type(simulator.memory).__module__ == "glfw"
    (unsaved,) = Baseline({"simulator": simulator}).save()["unsaved"]
    assert unsaved.startswith("simulator.memory")


def test_a_damaged_journal_leaves_the_snapshots(tmp_path):
    env = mixed("Numbered", "ModuleState")
    state, expected = in_new_process(live, env, tmp_path, [40, 80])
    (file,) = tmp_path.glob("*.calls")
    file.write_bytes(file.read_bytes()[:-9] + b"damaged..")
    restored, replies = in_new_process(resumed, env, tmp_path, state, "auto")
    assert (restored.method, restored.problems, replies) == ("snapshot", [], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_a_snapshot_serves_another_number_of_workers(before, after, tmp_path):
    env = mixed("NewViews", "OldGenerator", n=3)
    state, expected = live(env, tmp_path, [40, 80], 50, workers=before)
    restored, replies = resumed(env, tmp_path, state, "snapshot", 50, workers=after)
    assert (restored.problems, replies) == ([], expected)


@pytest.mark.parametrize("mode", ["auto", "snapshot"])
@pytest.mark.parametrize("env_id", ["ingredients.UnseededGenerator", "ingredients.ReseedsItself"])
def test_fresh_entropy_is_named(env_id, mode, tmp_path):
    state, _ = in_new_process(live, EnvSettings(id=env_id), tmp_path, [40, 80])
    restored, replies = in_new_process(resumed, EnvSettings(id=env_id), tmp_path, state, mode)
    assert "not repeatable" in restored.problems[0] and "env.seed_resets" in restored.problems[0]
    assert len(replies) == 300


def test_seed_resets_makes_an_env_that_reseeds_itself_repeat(tmp_path):
    env = EnvSettings(id="ingredients.ReseedsItself", seed_resets=True)
    state, expected = live(env, tmp_path, [40, 80])
    restored, replies = resumed(env, tmp_path, state, "auto")
    assert (restored.problems, replies) == ([], expected)


def test_reset_takes_no_step_and_keeps_the_curriculum(tmp_path):
    env = EnvSettings(id="toys.Curriculum")
    with started(env, tmp_path, "reset", 0) as pool:
        pool.env_method("raise_level", 3)
        play(pool, 0, 40)
        saved, episodes = pool.journal.state_dict(), pool.get_attr("episodes")[0]
    with started(env, tmp_path, "reset", 0) as pool:
        pool.hosts.step = None
        restorer = EnvRestorer(pool.journal, env.id, "reset", tmp_path, lambda: None)
        assert restorer.restore(saved, tmp_path, has_changed=False).method == "reset"
        restorer.start_new_episodes(pool.reset)
        assert (pool.get_attr("level"), pool.get_attr("episodes")) == ([3], [episodes + 1])
    assert list(tmp_path.iterdir()) == []


def test_the_watch_sees_and_restores_each_global_generator():
    import torch

    watch = GeneratorWatch(with_torch=True)
    for draw in (
        random.random,
        random.gauss,
        np.random.random,
        np.random.normal,
        lambda: float(torch.rand(())),
    ):
        for _ in range(3):  # every other normal number comes from a cache
            watch.forget()
            before, value = watch.read(), draw()
            watch.put(watch.needed(before))
            assert draw() == value
    assert watch.needed(watch.read()) is None
