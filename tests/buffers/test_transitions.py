"""`rlframe.Transitions`, the .npz format, and how sources enter a run's identity."""

import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from recording import as_set, record
from toys import GoalWalk, Walk

from rlframe import RlframeError, Transitions
from rlframe.buffers.formats.npz import read_npz
from rlframe.buffers.preprocessing import EnvSpaces, preprocess
from rlframe.config.compose import compose_job
from rlframe.runs.identity import learning_settings, run_id

WALK = EnvSpaces(Walk().observation_space, Walk().observation_space, Walk().action_space, 1, 17)


def read(arrays, env_spaces=WALK):
    np.savez("data.npz", **arrays)
    dataset = read_npz(Path("data.npz"))
    dataset.break_at_jumps()
    preprocess(dataset, env_spaces)
    return dataset


def identity(*overrides):
    return run_id(compose_job(overrides).settings)


def test_recording_needs_no_torch_and_importing_no_numpy():
    code = (
        "import sys, rlframe; assert 'numpy' not in sys.modules; t = rlframe.Transitions(); "
        "t.add([0], [0], 0, [1], False, True); t.save('a.npz'); assert len(t.load('a.npz')) == 1; "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("env", [Walk(), Walk(discrete=True), GoalWalk()])
def test_saved_transitions_load_back_and_numpy_reads_them(env):
    transitions = record(env)
    transitions.save("a folder/demos.npz")

    for arrays in (Transitions.load("a folder/demos.npz").arrays(), dict(np.load("a folder/demos.npz"))):
        np.testing.assert_equal(arrays, transitions.arrays())


def test_an_episode_equals_its_steps_and_closes_an_open_one():
    whole, stepwise, frames = Transitions(), Transitions(), [{"x": np.full(2, t)} for t in range(3)]
    whole.add(frames[0], 0, 5, frames[1], False, False)
    whole.add_episode(frames, [1, 2], [3, 4], terminated=True)
    whole.add_episode({"x": np.array([[0, 0], [1, 1]])}, [1], [3], terminated=False)
    for t, action, reward, *flags in [(0, 0, 5, 0, 1), (0, 1, 3, 0, 0), (1, 2, 4, 1, 0), (0, 1, 3, 0, 1)]:
        stepwise.add(frames[t], action, reward, frames[t + 1], *flags)
    frames[0]["x"] += 9  # envs reuse their arrays

    np.testing.assert_equal(whole.arrays(), stepwise.arrays())
    assert whole.arrays()["observations/x"][0].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (
            lambda t: t.add((np.zeros(2), {}), [0], 0, [0, 0], False, False),
            "observations: row 3 is not an array",
        ),
        (lambda t: t.add([0, 0], [0, 0], 0, [0, 0], False, False), r"actions: row 3 has shape \(2,\)"),
        (lambda t: t.add([0, 0], [0], np.nan, [0, 0], False, False), "rewards: row 3 holds nan"),
        (lambda t: t.add([0, 0], [0], [1, 2], [0, 0], False, False), "rewards: row 3 is not one number"),
        (lambda t: t.add({"x": 0}, [0], 0, {"x": 0}, False, False), "do not have the same keys"),
        (lambda t: t.add_episode([[0, 0]], [[0]], [0], terminated=True), "one more observation"),
    ],
)
def test_a_bad_step_is_refused_whole(add, message):
    transitions = record(steps=3)
    with pytest.raises(RlframeError, match=message):
        add(transitions)

    np.testing.assert_equal(transitions.arrays(), record(steps=3).arrays())


@pytest.fixture
def arrays():
    """Rows 16, 33 and 50 are at the time limit, row 59 is terminal, and row 60 is left open."""
    arrays = record().arrays()
    assert np.flatnonzero(arrays["terminations"]).tolist() == [59]
    assert np.flatnonzero(arrays["truncations"]).tolist() == [16, 33, 50]
    return arrays


@pytest.mark.parametrize(
    "flags",
    [
        lambda ended, cut: {"terminals": ended, "timeouts": cut},
        lambda ended, cut: {"dones": ended | cut, "timeouts": cut},
        lambda ended, cut: {"dones": ended, "timeouts": cut},
        lambda ended, cut: {"dones": ended | cut, "terminals": ended},
        lambda ended, cut: {"dones": ended | cut},
        lambda ended, cut: {"terminated": ended, "truncated": ended | cut},
        lambda ended, cut: {"terminals": ended},
    ],
)
def test_other_spellings_types_and_shapes_mean_the_same(arrays, flags):
    theirs = {"obs": arrays["observations"], "next_obs": arrays["next_observations"]}
    theirs |= {"actions": arrays["actions"][:, 0], "rewards": arrays["rewards"][:, None]}
    theirs |= {
        name: flag[:, None] for name, flag in flags(arrays["terminations"], arrays["truncations"]).items()
    }
    dataset = read({name: values.astype(np.float64) for name, values in theirs.items()})

    assert as_set(dataset.in_env_units()) == as_set(arrays)
    assert np.flatnonzero(dataset.breaks).tolist() == [16, 33, 50, 59, 60]
    np.testing.assert_allclose(dataset.columns["actions"], arrays["actions"] / 2, atol=1e-6)
    assert bool(dataset.notes) == (len(theirs) == 5)  # whatever had to be inferred is said


def with_value(name, row, value):
    def edit(arrays):
        arrays[name] = arrays[name].astype(np.float64)
        arrays[name][row:] = value

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (with_value("rewards", 7, np.nan), "rewards: row 7 holds nan"),
        (with_value("next_observations", 9, 1e300), "next_observations: row 9 holds 1e"),
        (with_value("actions", 11, 2.1), "actions: row 11 holds 2.1, outside"),
        (with_value("truncations", 5, 0.5), "truncations: row 5 holds 0.5"),
        (lambda a: a.pop("next_observations"), "has no next_observations"),
        (lambda a: a.pop("terminations"), "has no terminations"),
        (lambda a: a.update(obs=a["observations"]), "two names"),
        (lambda a: a.update(actions=a["actions"][:-1]), "actions has 60 rows and rewards has 61, so row 60"),
        (lambda a: a.update(actions=np.zeros((61, 2))), r"actions: row 0 has shape \(2,\)"),
        (lambda a: a.update(rewards=np.zeros((61, 4))), r"rewards has shape \(61, 4\)"),
        (lambda a: a.update(observations=np.array([{}] * 61)), "observations holds Python objects"),
        (lambda a: a.update({name: values[:0] for name, values in a.items()}), "no transitions"),
        (lambda a: a.update(record(Walk(size=3)).arrays()), r"observations: row 0 has shape \(3,\)"),
    ],
)
def test_bad_data_names_the_field_and_the_row(arrays, edit, message):
    edit(arrays)
    with pytest.raises(RlframeError, match=message):
        read(arrays)


@pytest.mark.parametrize("action", [3, -1, 0.5])
def test_a_discrete_action_must_be_one_of_the_envs(action):
    arrays = record(Walk(discrete=True)).arrays()
    with_value("actions", 4, action)(arrays)
    with pytest.raises(RlframeError, match="actions: row 4"):
        read(arrays, EnvSpaces(WALK.raw_space, WALK.raw_space, spaces.Discrete(3)))


def test_an_archive_beyond_memory_is_refused_from_its_headers(arrays):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in arrays:
            archive.writestr(f"{name}.npy", header.getvalue())

    with pytest.raises(RlframeError, match=r"would unpack to 240\.0 TB"):
        read_npz(Path("huge.npz"))


@pytest.mark.parametrize("kept", [0, 100, -30])
def test_a_torn_archive_is_refused(kept):
    record().save("whole.npz")
    Path("torn.npz").write_bytes(Path("whole.npz").read_bytes()[:kept])
    with pytest.raises(RlframeError, match=r"not a whole \.npz"):
        Transitions.load("torn.npz")


def test_the_identity_follows_the_content_whatever_the_path(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    record().save("a.npz")
    first, odd = identity("buffer.prefill=a.npz"), "mes démos/lr=0.1 (b).npz"
    Path(odd).parent.mkdir()
    shutil.copy("a.npz", odd)
    shutil.copy("a.npz", "a,b.npz")

    for path in (odd, f"~/{odd}", f"[{odd}]", "a,b.npz"):
        assert identity(f"buffer.prefill={path}") == first
    assert identity(f"buffer.prefill=[a.npz, {odd}]") not in (first, identity())
    record(seed=1).save("a.npz")
    assert identity("buffer.prefill=a.npz") != first


def test_unset_sources_stay_out_of_the_identity():
    keys = learning_settings(compose_job(["buffer.prefill=[]"]).settings)

    assert not keys.keys() & {"buffer.prefill", "continue_from", "init_from"}


def test_an_on_policy_run_notes_a_prefill_and_is_the_same_run():
    job = compose_job(["algo=ppo", "buffer.prefill=nowhere.npz", "buffer.size=10"])

    assert job.notes == ["ppo keeps no replay buffer, so the buffer settings have no effect."]
    assert run_id(job.settings) == identity("algo=ppo")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("buffer.prefill=nowhere.npz", "nowhere.npz does not exist"),
        ("buffer.prefill=minari:walk/none-v0", "no Minari dataset walk/none-v0"),
        ("buffer.prefill=.", "not a run folder"),
        ("continue_from=.", "not a run folder"),
        ("init_from=.", "holds no model.zip"),
        ("init_from=[a,b]", "expected a path"),
    ],
)
def test_a_source_that_is_not_there_is_explained(override, message):
    with pytest.raises(RlframeError, match=message):
        compose_job([override])
