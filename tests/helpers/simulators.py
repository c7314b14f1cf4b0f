"""Envs whose simulator is a process of its own, or is hard to get rid of. Workers import this: no torch."""

import multiprocessing
import subprocess
import time
from pathlib import Path

from toys import FlakyWalk, Walk


def _echo(connection):
    while True:
        connection.send(connection.recv())


class Forked(Walk):
    def __init__(self):
        super().__init__()
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_echo, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def step(self, action):
        self.connection.send(action)
        return super().step(self.connection.recv())

    def close(self):
        self.process.terminate()
        self.process.join()


class Program(Walk):
    """Its simulator dies of any signal to the process group."""

    def __init__(self):
        super().__init__()
        self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def step(self, action):
        if self.episodes == 9:
            Path("waiting").touch()
            self.process.wait()
        self.process.stdin.write(b"x")
        self.process.stdout.read(1)
        return super().step(action)

    def close(self):
        self.process.stdin.write(b"quit")
        self.process.kill()
        self.process.wait()


class BadlyClosed(FlakyWalk):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def close(self):
        if self.how == "raise":
            raise ConnectionError("there is no one to say goodbye to")
        if self.how == "hang":
            Path("closing").touch()
            time.sleep(600)


class Waiting(Walk):
    """A step lasts for as long as the file `hold` is in the working directory, and a little longer."""

    def __init__(self, free_episodes=2):
        super().__init__()
        self.free_episodes = free_episodes

    def step(self, action):
        if self.episodes > self.free_episodes and Path("hold").exists():
            Path("waiting").touch()
            while Path("hold").exists():
                time.sleep(0.01)
            time.sleep(1)
        return super().step(action)


class NeverReady(Walk):
    def __init__(self):
        Path("waiting").touch()
        time.sleep(600)
