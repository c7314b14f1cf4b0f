"""Running rlframe in real processes that can be killed."""

import functools
import itertools
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

TESTS = Path(__file__).parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(TESTS)}

# Forking from a server that has already trained saves seconds on each start.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm_up", __name__])


def cli(*arguments, cwd, env=None, **options):
    """`python -m rlframe` in a new interpreter, as a user runs it."""
    command = [sys.executable, "-m", "rlframe", *map(str, arguments)]
    environment = ENVIRONMENT | (env or {})
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, **options
    )


class Command:
    """The command line in a forked process, which leads a process group of its own."""

    def __init__(self, arguments, output, kill_at=None):
        """`kill_at` is ("step", n) or ("fsync", n): SIGKILL at that step, or before the nth fsync."""
        self._output = Path(output)
        with patch.dict(os.environ, ENVIRONMENT, clear=True):  # the server ignores this process's sys.path
            multiprocessing.forkserver.ensure_running()
        self._process = _context.Process(
            target=_main, args=(list(map(str, arguments)), dict(os.environ), self._output, kill_at)
        )
        self._process.start()
        self.pid = self._process.pid

    def wait(self, seconds=300):
        """The exit code, or None if it is still running."""
        self._process.join(seconds)
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        return self.wait()

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else ""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def _main(arguments, variables, output, kill_at):
    from rlframe.__main__ import main

    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if kill_at:
        _arm(*kill_at)
    sys.argv = ["rlframe", *arguments]
    main()


def _arm(kind, number):
    """Kills this process at its nth fsync, or just after the step of the envs that reaches a timestep.

    No callback is involved, since the run would then collect in SB3's loop.
    """
    from rlframe.algos import BC
    from rlframe.algos.base import Algorithm
    from rlframe.envs.pool import EnvPool

    fsync, learn_in_run, step_wait = os.fsync, Algorithm.learn_in_run, EnvPool.step_wait
    calls, models = itertools.count(1), []

    def die_at(count):
        if count >= number:
            os.kill(os.getpid(), signal.SIGKILL)

    def counting_fsync(descriptor):
        die_at(next(calls))
        return fsync(descriptor)

    def noting_the_model(model, *args, **kwargs):
        models.append(model)
        return learn_in_run(model, *args, **kwargs)

    def counting_step_wait(pool):
        reply = step_wait(pool)
        die_at(models[-1].num_timesteps + pool.num_envs if models else 0)
        return reply

    def counting_train(model, train=BC.train):  # cloning steps no env
        die_at(model.num_timesteps)
        train(model)

    if kind == "step":
        BC.train = functools.wraps(BC.train)(counting_train)
        Algorithm.learn_in_run, EnvPool.step_wait = noting_the_model, counting_step_wait
    else:
        os.fsync = counting_fsync
