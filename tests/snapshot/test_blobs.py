"""Large data is pickled once, and still comes back as it was, with what it shared."""

import pickle
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlframe.snapshot import Baseline, blobs

Pair = namedtuple("Pair", "step value")


@dataclass
class Record:
    step: int
    values: list


@dataclass(slots=True)
class Slotted:
    step: int
    values: list


ENTRIES = {
    "numbers": lambda step: step / 7,
    "arrays": lambda step: np.full(4, step),
    "dicts": lambda step: {"step": step, "reward": np.float32(step), "at": np.full(2, step)},
    "named tuples": lambda step: Pair(step, [step / 3]),
    "records": lambda step: Record(step, [step / 3]),
    "slots": lambda step: Slotted(step, [step / 3]),
}


def new_owner():
    return SimpleNamespace(history=[], late=None)


def restored(snapshot):
    owner = new_owner()
    assert Baseline({"env": owner}).load(pickle.loads(pickle.dumps(snapshot))) == []
    return owner


def new_bytes(snapshot, earlier):
    added = (blob for name, blob in snapshot["blobs"].items() if name not in earlier["blobs"])
    return len(snapshot["values"]) + sum(map(len, added))


@pytest.mark.parametrize("kind", ENTRIES)
def test_only_the_end_of_a_history_is_pickled_again(kind, monkeypatch):
    baseline = Baseline({"env": (owner := new_owner())})
    owner.history += map(ENTRIES[kind], range(30_000 if kind == "numbers" else 8_000))
    first = baseline.save()
    owner.history += map(ENTRIES[kind], range(10))
    made, chunk = [], blobs.Chunk
    monkeypatch.setattr(blobs, "Chunk", lambda *arguments: made.append(1) or chunk(*arguments))
    second = baseline.save()

    assert len(made) <= 2
    assert new_bytes(second, first) < 60_000 < sum(map(len, second["blobs"].values())) / 2
    assert repr(restored(second).history[::97]) == repr(owner.history[::97])


@pytest.mark.parametrize(
    "grown",
    [
        lambda size: np.arange(size * 10),
        lambda size: "".join(f"{step:>79}\n" for step in range(size)),
        lambda size: dict.fromkeys(range(size * 10), 0.5),
        lambda size: deque(range(size * 10), maxlen=10**6),
        lambda size: defaultdict(
            list, {name: [name + step / 7 for step in range(size)] for name in range(20)}
        ),
    ],
)
def test_so_is_the_end_of_whatever_was_made_later(grown):
    baseline = Baseline({"env": (owner := new_owner())})
    owner.late = grown(20_000)
    first = baseline.save()
    owner.late = grown(20_002)
    second = baseline.save()

    assert new_bytes(second, first) < sum(map(len, second["blobs"].values())) / 4
    late = restored(second).late
    assert type(late) is type(owner.late) and np.all(late == owner.late)


def shape_of(value, numbers):
    """The values, and which mutable objects are the same one."""
    if isinstance(value, int | float | tuple | None):
        return value
    if id(value) in numbers:
        return "the same as", numbers[id(value)]
    numbers[id(value)] = len(numbers)
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list):
        return [shape_of(item, numbers) for item in value]
    parts = value if isinstance(value, dict) else vars(value)
    return {key: shape_of(part, numbers) for key, part in parts.items()}


EDITS = {
    "append": lambda owner, item: owner.history.extend(new_item(step) for step in range(9)),
    "append again": lambda owner, item: owner.history.append(item),
    "drop": lambda owner, item: owner.history.pop(len(owner.history) // 3),
    "set an attribute": lambda owner, item: setattr(item, "step", item.step + 1),
    "write to an array": lambda owner, item: item.values[0].__iadd__(1),
    "rename a key": lambda owner, item: item.values[1].update(
        {max(item.values[1]) + 1: item.values[1].popitem()[1]}
    ),
    "grow a list": lambda owner, item: item.values.append(0.5),
    "keep": lambda owner, item: setattr(owner, "late", item),
    "keep a part": lambda owner, item: setattr(owner, "late", item.values[0]),
    "copy the list": lambda owner, item: setattr(owner, "late", list(owner.history)),
    "point back": lambda owner, item: item.values.append(owner.history if owner.late is None else owner.late),
    "share a part": lambda owner, item: item.values.append(owner.history[0].values[1]),
}


def new_item(step):
    return Record(step, [np.full(2, step), {0: step}])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.integers(0, 999)), min_size=1, max_size=8))
def test_no_edit_of_old_items_is_missed_and_what_was_shared_stays_shared(edits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "_CHUNK_BYTES", 500)
        baseline = Baseline({"env": (owner := new_owner())})
        owner.history += map(new_item, range(40))
        assert len(baseline.save()["blobs"]) > 3
        for edit, index in edits:
            EDITS[edit](owner, owner.history[index % len(owner.history)])
            assert shape_of(restored(baseline.save()), {}) == shape_of(owner, {})
