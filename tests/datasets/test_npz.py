"""Reading an .npz, and checking it against an env."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from recording import as_set, record
from toys import Walk

from rlframe import RlframeError, Transitions
from rlframe.datasets.filling import EnvSpaces, preprocess
from rlframe.datasets.transitions import read_npz

WALK = EnvSpaces(Walk().observation_space, Walk().observation_space, Walk().action_space, 1, 17)


def read(arrays, env_spaces=WALK):
    np.savez("data.npz", **arrays)
    dataset = read_npz(Path("data.npz"))
    dataset.break_at_jumps()
    preprocess(dataset, env_spaces)
    return dataset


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
