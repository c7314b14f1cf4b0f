"""A buffer's rows on disk."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlframe.buffers import storage
from rlframe.buffers.frames import FrameArray, FrameCodec
from rlframe.buffers.storage import RowIndex, is_intact, read_rows, write_rows
from rlframe.runs.store import DamagedError


def live_rows(folder, index):
    assert all(is_intact(folder, segment) for segment in index.segments)
    arrays = index.new_arrays(index.end - index.start)
    files = [(each, io.BytesIO((folder / each.file).read_bytes())) for each in index.segments]
    read_rows(arrays, index, files, index.start, at=0)
    rows = np.asarray(arrays["row"]).reshape(index.end - index.start, -1)
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()


def add_rows(ring, start, end):
    for row in range(start, end):
        ring[row % len(ring)] = row


def frame_ring(capacity):
    return FrameArray.zeros((capacity, 2), FrameCodec((2, 3, 9), np.dtype(np.int16), count=2))


@settings(max_examples=30)
@given(
    st.integers(1, 300),
    st.lists(st.integers(1, 40) | st.integers(1, 700), min_size=1, max_size=12),
    st.booleans(),
)
def test_every_save_reads_back_as_the_buffer_then_was(capacity, additions, has_frames):
    ring, indexes, end = frame_ring(capacity) if has_frames else np.zeros((capacity, 2), np.int64), [None], 0
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)  # thousands would take minutes
        patch.setattr(storage, "_CHUNK_FRAME_BYTES", 500)
        for count in additions:
            add_rows(ring, end, end := end + count)
            indexes.append(write_rows(Path(name), {"row": ring}, end, indexes[-1]))
        for index in indexes[1:]:
            stored = RowIndex.from_json(json.loads(json.dumps(index.to_json())))
            assert live_rows(Path(name), stored) == list(range(max(0, index.end - capacity), index.end))


def test_a_long_run_writes_each_row_once_into_few_files(tmp_path):
    ring, index, most_files = np.zeros((3200, 2), np.int64), None, 0
    for end in range(17, 7000, 17):
        add_rows(ring, end - 17, end)
        index = write_rows(tmp_path, {"row": ring}, end, index)
        most_files = max(most_files, len(index.segments))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == index.end * index.record.itemsize
    assert most_files <= 66
    assert sum(segment.rows for segment in index.segments) <= 1.05 * len(ring)


def test_rows_appended_by_an_abandoned_checkpoint_are_replaced(tmp_path):
    ring = np.zeros((3200, 2), np.int64)
    add_rows(ring, 0, 3250)
    kept = write_rows(tmp_path, {"row": ring}, 3250, write_rows(tmp_path, {"row": ring}, 3200, None))
    write_rows(tmp_path, {"row": ring - 1}, 3280, kept)
    add_rows(ring, 3250, 3260)
    assert live_rows(tmp_path, write_rows(tmp_path, {"row": ring}, 3260, kept)) == list(range(60, 3260))


def test_a_buffer_that_was_replaced_between_saves_takes_one_file(tmp_path):
    ring = np.zeros((320, 2), np.int64)
    add_rows(ring, 0, 700)
    index = write_rows(tmp_path, {"row": ring}, 700, write_rows(tmp_path, {"row": ring}, 320, None))
    assert (len(index.segments), live_rows(tmp_path, index)) == (1, list(range(380, 700)))


def test_any_changed_byte_among_frames_is_damage(tmp_path):
    add_rows(ring := frame_ring(96), 0, 3)
    index = write_rows(tmp_path, {"row": ring}, 3, None)
    (segment,) = index.segments
    content = (tmp_path / segment.file).read_bytes()
    for at in range(len(content)):
        damaged = content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :]
        with pytest.raises(DamagedError):
            read_rows(index.new_arrays(3), index, [(segment, io.BytesIO(damaged))], 0, at=0)
