import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time
from contextlib import suppress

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


def test_looking_at_ones_own_lock_does_not_release_it(tmp_path):
    with lock.holding(tmp_path / ".lock"):
        assert f"process {os.getpid()}" in lock.holder(tmp_path / ".lock")
        assert is_refused_elsewhere(tmp_path / ".lock", lambda: setattr(fcntl, "flock", lambda *_: None))


@pytest.fixture
def without_locks(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 1.5)


def move_to_another_machine():
    socket.gethostname = lambda: "another"


@pytest.mark.usefixtures("without_locks")
@pytest.mark.parametrize("prepare", [lambda: None, move_to_another_machine])
def test_without_locks_a_second_writer_is_refused(prepare, tmp_path):
    with lock.holding(tmp_path / ".lock"):
        assert is_refused_elsewhere(tmp_path / ".lock", prepare)
        lock.check_still_held(tmp_path / ".lock")
    assert lock.holder(tmp_path / ".lock") is None and list(tmp_path.iterdir()) == [tmp_path / ".lock"]


@pytest.mark.usefixtures("without_locks")
@pytest.mark.parametrize("prepare", [lambda: None, move_to_another_machine])
def test_without_locks_a_killed_holder_does_not_block(prepare, tmp_path):
    def die():
        prepare()
        with lock.holding(tmp_path / ".lock"):
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=die)
    process.start()
    process.join()
    with lock.holding(tmp_path / ".lock"):
        assert f"process {os.getpid()} " in lock.holder(tmp_path / ".lock")
    assert list(tmp_path.iterdir()) == [tmp_path / ".lock"]


@pytest.mark.usefixtures("without_locks")
def test_without_locks_contenders_never_overlap(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add_ten():
        added = 0
        while added < 10:
            with suppress(lock.RunHeldError), lock.holding(tmp_path / ".lock"):
                value = int(counter.read_text())
                time.sleep(0.001)
                counter.write_text(str(value + 1))
                added += 1

    processes = [multiprocessing.get_context("fork").Process(target=add_ten) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert counter.read_text() == "40"
