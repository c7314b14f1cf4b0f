import errno
import fcntl
import logging
import multiprocessing
import os

import pytest

from rlframe.runs import lock


def is_refused_elsewhere(path, prepare=lambda: None):
    def attempt():
        prepare()
        try:
            with lock.holding(path):
                os._exit(0)
        except lock.RunHeldError:
            os._exit(7 if lock.holder(path) else 8)

    process = multiprocessing.get_context("fork").Process(target=attempt)
    process.start()
    process.join()
    return process.exitcode == 7


def test_the_lock_holds_where_flock_stays_on_one_node(tmp_path):
    with lock.holding(tmp_path / ".lock"):
        assert is_refused_elsewhere(tmp_path / ".lock", lambda: setattr(fcntl, "flock", lambda *_: None))
    assert not is_refused_elsewhere(tmp_path / ".lock")


def test_it_excludes_the_first_release_and_is_excluded_by_it(tmp_path):
    with (tmp_path / ".lock").open("w") as released:
        with lock.holding(tmp_path / ".lock"), pytest.raises(BlockingIOError):
            fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert is_refused_elsewhere(tmp_path / ".lock")


def test_looking_at_ones_own_lock_does_not_release_it(tmp_path):
    with lock.holding(tmp_path / ".lock"):
        assert f"process {os.getpid()}" in lock.holder(tmp_path / ".lock")
        assert is_refused_elsewhere(tmp_path / ".lock", lambda: setattr(fcntl, "flock", lambda *_: None))


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    monkeypatch.setattr(lock, "_has_warned", False)
    with caplog.at_level(logging.WARNING), lock.holding(tmp_path / ".lock"):
        assert lock.holder(tmp_path / ".lock") is None
    assert "has no locks" in caplog.text
