"""Files and folders are written whole or not at all."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlframe.errors import UsageError
from rlframe.runs import store


def commit(folder, content):
    with store.committing(folder, step=1) as staging:
        (staging / "data").write_bytes(content)


@given(st.sampled_from(["data", store.MANIFEST]), st.integers(0, 10_000), st.integers(0, 7))
def test_a_flipped_bit_is_found_or_changes_nothing(name, position, bit):
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "best"
        commit(folder, bytes(range(200)))
        intact = store.verify(folder)
        content = bytearray((folder / name).read_bytes())
        content[position % len(content)] ^= 1 << bit
        (folder / name).write_bytes(content)
        try:
            assert store.verify(folder) == intact and name == store.MANIFEST  # whitespace in the JSON
        except store.DamagedError as error:
            assert name in str(error)


def test_a_failed_commit_leaves_the_last_one(tmp_path):
    commit(tmp_path / "best", b"old")
    with pytest.raises(OSError), store.committing(tmp_path / "best") as staging:
        (staging / "data").write_bytes(b"half")
        raise OSError
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
    assert (tmp_path / "best/data").read_bytes() == b"old"


def test_a_kill_between_the_two_renames_is_undone(tmp_path):
    commit(tmp_path / "best", b"old")
    (tmp_path / "best").rename(tmp_path / ".best.previous")
    (tmp_path / ".best.tmp").mkdir()
    assert (store.committed(tmp_path / "best") / "data").read_bytes() == b"old"
    store.clean_up(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["best"]


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 99)
        commit(tmp_path / "best", b"")
    with pytest.raises(UsageError, match="format 99"):
        store.verify(tmp_path / "best")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    store.write_atomically(tmp_path / "file", b"old")
    with pytest.raises(OSError), store.writing_atomically(tmp_path / "file") as temporary:
        temporary.write_bytes(b"half")
        raise OSError
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with store.writing_atomically(tmp_path / "file") as slower:
        slower.write_bytes(b"slower")
        store.write_atomically(tmp_path / "file", b"quicker")
    assert (tmp_path / "file").read_bytes() == b"slower"


@pytest.mark.parametrize(("suffix", "survives"), [(".tmp", False), (".draft", True)])
def test_cleaning_up_spares_a_writer_without_the_lock(suffix, survives, tmp_path):
    with store.writing_atomically(tmp_path / "file", suffix) as temporary:
        temporary.touch()
        store.clean_up(tmp_path)
        assert temporary.exists() == survives
        temporary.touch()


def test_an_output_that_cannot_be_written_is_bad_input(tmp_path):
    (tmp_path / "folder/inside").mkdir(parents=True)
    with (
        pytest.raises(UsageError, match="Cannot write"),
        store.writing_output(tmp_path / "folder") as temporary,
    ):
        temporary.touch()
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
