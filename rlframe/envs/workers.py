"""Runs a host in this process, in a new one or in a fork, behind one interface.

A new worker does not import torch. It is started with `python -m` rather than through multiprocessing, which
would import the user's main script again, and does not work inside joblib's workers.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import cloudpickle
import psutil

from rlframe.config import secrets
from rlframe.envs.factory import Recipe
from rlframe.envs.host import Description, Host, code_of
from rlframe.envs.seeding import preserving_globals
from rlframe.envs.vector.host import VectorHost
from rlframe.errors import WORKER_NOTE, RlframeError, RunError, users_traceback
from rlframe.runs.inputs import recording
from rlframe.system.output import ignoring_output_errors
from rlframe.system.signals import STOP_SIGNALS, die_with, disregard, holding_signals

_NOT_FORK_SAFE = {"jax", "jaxlib", "tensorflow"}
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_CLOSE, _SECONDS_TO_FINISH_A_CALL = 5, 0.1


class InProcess:
    """A host in this process, with the interface of `Worker`."""

    def __init__(self, recipe: Recipe) -> None:
        self.host = host_for(recipe)

    def send(self, method: str, *args: Any) -> None:
        self._request = getattr(self.host, method), args

    def receive(self, timeout: float | None = None) -> Any:
        method, args = self._request
        return method(*args)

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self.host, method)(*args)

    def close(self) -> None:
        self.host.close()


class Worker:
    """A host in another process. `description` names its envs in error messages."""

    def __init__(self, connection: Connection, pid: int, description: str) -> None:
        self._connection, self.description = connection, description
        self._process = psutil.Process(pid)
        self._popen: subprocess.Popen | None = None
        self.last_request: str | None = None
        """The method whose reply is awaited, if any."""

    @classmethod
    def spawn(cls, recipe: Recipe, description: str, variables: dict[str, str] | None = None) -> "Worker":
        """Starts a new interpreter, with `variables` added to its environment."""
        ours, theirs = Pipe()
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path)} | secrets.variables_for_a_worker()
        with holding_signals(), theirs:
            popen = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    __name__,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    recording.state_for_a_worker(),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_ONE_THREAD | os.environ | inherited | (variables or {}),
            )
        worker = cls(ours, popen.pid, description)
        worker._popen = popen
        with suppress(OSError):  # `receive` reports the death
            ours.send_bytes(cloudpickle.dumps(recipe))
        return worker

    @classmethod
    def fork_this_process(cls, recipe: Recipe, description: str) -> "Worker":
        """The worker inherits this process's classes, registered envs and hash order as they are now."""
        ours, theirs = Pipe()
        with theirs:
            return cls(ours, _fork_server(recipe, theirs, ours), description)

    def fork(self) -> "Worker":
        """Forks this worker, which must hold no env."""
        ours, theirs = Pipe()
        self.send("fork")
        with theirs, suppress(OSError):
            send_handle(self._connection, theirs.fileno(), self._process.pid)
        return Worker(ours, self.receive(), self.description)

    def send(self, method: str, *args: Any) -> None:
        request = (pickle.dumps if method == "step" else cloudpickle.dumps)((method, args))
        self.last_request = args[0] if method == "call_envs" else method
        with suppress(OSError):  # `receive` reports the death
            self._connection.send_bytes(request)

    def receive(self, timeout: float | None = None) -> Any:
        if timeout and not self._connection.poll(timeout):
            raise TimeoutError(f"no reply in {timeout:.0f} s")
        try:
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise RunError(f"The worker that hosts {self.description} {self._cause_of_death()}") from None
        self.last_request = None
        if error:
            raise error
        return result

    def ask(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        """Waits for the envs to close, since the next envs may need their port or their licence."""
        if not self._connection.closed:
            if self.last_request and not self._connection.poll(_SECONDS_TO_FINISH_A_CALL):
                with suppress(psutil.NoSuchProcess):
                    self._process.kill()
            self.send("exit")
            with self._connection, suppress(EOFError, OSError):
                while self._connection.poll(_SECONDS_TO_CLOSE):
                    self._connection.recv_bytes()
            self._end()

    def _cause_of_death(self) -> str:
        code = self._end()
        if code is None:
            return "ended in the middle of a call."
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return f"{cause}. To debug the env, set env.workers=0."

    def _end(self) -> int | None:
        """Waits for the process or kills it. Returns its exit code, unless it is a fork."""
        if self._popen:
            with suppress(subprocess.TimeoutExpired):
                return self._popen.wait(_SECONDS_TO_CLOSE)
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        if self._popen:
            return self._popen.wait()
        with suppress(ChildProcessError):  # a fork of a worker is not this process's child
            os.waitpid(self._process.pid, 0)
        return None


AnyHost = InProcess | Worker


class IsolatedHosts:
    """Provides hosts for evaluation and trials, whose envs affect neither training nor each other.

    A user's env gets a new process each time, forked from a template that training has never touched. So any
    state on its class or in its module starts the same each time. Create this object before any env is built
    in this process.
    """

    def __init__(self, recipe: Recipe, description: str, *, in_parallel: bool = False) -> None:
        self.recipe, code = recipe, code_of(recipe)
        # Gymnasium's and ALE's envs share no state, and a seeded reset makes them as good as new.
        self.has_users_code = code.has_users_code
        self._is_reusable = not (self.has_users_code or recipe.is_vector)
        self._idle: list[AnyHost] = []
        self._templates: list[Worker] = []
        cannot_fork = code.has_process_resources or code.packages & _NOT_FORK_SAFE
        if not (self.has_users_code or in_parallel):
            self.new_host: Any = partial(InProcess, recipe)
        elif (cannot_fork or ("torch" in code.packages and _forks_lack_cuda())) and _can_be_pickled(recipe):
            self.new_host = partial(Worker.spawn, recipe, description)
        else:
            self._templates = [Worker.fork_this_process(recipe, description)]
            self.new_host = lambda: self._templates[-1].fork()

    def warm_up(self, rows: int = 1) -> Description:
        """Builds one env in the template, so that what its class or module caches is loaded only once."""
        host = self.new_host()
        try:
            with preserving_globals():
                description, can_be_forked = host.ask("warm_up", rows)
        except BaseException:
            host.close()
            raise
        if self._templates and can_be_forked:
            self._templates.append(host)
        else:
            host.close()
        return description

    def acquire(self, seeds: Sequence[int], rows: int = 1) -> list[AnyHost]:
        """Returns a host with built envs for each seed. Pass each to `release` afterwards."""
        reused = [self._idle.pop() for _ in seeds[: len(self._idle)]]
        hosts = list(reused)
        try:
            for host in reused:
                host.send("wrap_again")
            for seed in seeds[len(reused) :]:
                hosts.append(self.new_host())
                hosts[-1].send("build", range(rows), seed)
            with preserving_globals():
                replies(hosts)
        except BaseException:
            for host in hosts:
                host.close()
            raise
        return hosts

    @contextmanager
    def trial(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Iterator[Any]:
        """Yields `function(host, *args)` for a new host without envs, which stays open within the block."""
        with closing(self.new_host()) as host:
            with preserving_globals():
                host.send("apply", function, *args)
                result = host.receive(timeout)
            yield result

    def release(self, host: AnyHost) -> None:
        if self._is_reusable and not getattr(host, "last_request", None):
            self._idle.append(host)
        else:
            host.close()

    def close(self) -> None:
        for hosts in (self._idle, self._templates):
            while hosts:
                hosts.pop().close()


def _forks_lack_cuda() -> bool:
    """Whether this machine has a GPU that a fork of this process could not use.

    Calling `torch.cuda.is_available()` has that effect but leaves `is_initialized()` false, so this function
    tries CUDA in a fork.
    """
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        return True
    if not cuda.device_count():  # this asks the driver without starting CUDA
        return False
    if (child := os.fork()) == 0:
        try:
            cuda.init()
        except BaseException:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def _can_be_pickled(recipe: Recipe) -> bool:
    """A class from the main script is pickled with its globals, which may include a socket or the like."""
    with suppress(TypeError, pickle.PicklingError):
        return bool(cloudpickle.dumps(recipe))
    return False


def replies(hosts: Iterable[AnyHost]) -> list[Any]:
    """Receives a reply from each host. All are read before any error is raised, so that none is left over."""
    results, errors = [], []
    for host in hosts:
        try:
            results.append(host.receive())
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def host_for(recipe: Recipe) -> Host:
    return VectorHost(recipe) if recipe.is_vector else Host(recipe)


def _fork_server(recipe: Recipe, connection: Connection, parents: Connection) -> int:
    """Forks a child that serves `connection` and closes the parent's end, `parents`. Returns its pid."""
    parent = os.getpid()
    _flush()
    with holding_signals():
        if pid := os.fork():
            return pid
        try:
            gc.freeze()  # the parent's garbage may own threads or files, which a child must not release
            parents.close()
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            _serve(connection, parent, recipe)
        finally:
            _flush()
            os._exit(0)


def _serve(connection: Connection, parent: int, recipe: Recipe | None = None) -> None:
    """A worker's main loop, which answers each request with a pair (result, error)."""
    # Terminals and SLURM send these to every process of a job. The trainer alone acts on them.
    for signum in STOP_SIGNALS:
        signal.signal(signum, disregard)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    die_with(parent)  # a closed connection is not enough: the env may be stuck in a step
    # A child of the env that kept this end open would hide the worker's death from the trainer.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    host = None
    with ignoring_output_errors(), suppress(EOFError, OSError):  # the trainer has closed its end
        pickled_recipe = b"" if recipe else connection.recv_bytes()
        while True:
            request = connection.recv_bytes()
            try:
                recipe = recipe or pickle.loads(pickled_recipe)
                host = host or host_for(recipe)
                method, args = pickle.loads(request)
                if method == "exit":
                    break
                result = _fork_for(recipe, connection) if method == "fork" else getattr(host, method)(*args)
                reply = _pickled_reply(result, has_infos=method in ("step", "reset"))
            except Exception as error:
                reply = pickle.dumps((None, _portable(error)))
            connection.send_bytes(reply)
    if host:
        host.close()
    _flush()
    connection.close()


def _fork_for(recipe: Recipe, connection: Connection) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    with Connection(recv_handle(connection)) as theirs:
        return _fork_server(recipe, theirs, connection)


def _pickled_reply(result: Any, has_infos: bool) -> bytes:
    """An info may hold a lambda, which needs cloudpickle, or a handle, which is sent as None."""
    with suppress(Exception):
        return pickle.dumps((result, None))
    return bytes(cloudpickle.dumps((_without_handles(result) if has_infos else result, None)))


def _without_handles(value: Any) -> Any:
    with suppress(Exception):
        cloudpickle.dumps(value)
        return value
    if isinstance(value, dict):
        return {key: _without_handles(part) for key, part in value.items()}
    return list(map(_without_handles, value)) if isinstance(value, list | tuple) else None


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _portable(error: Exception) -> Exception:
    """A picklable copy of the error, with this process's traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(error, RlframeError):
        lines = users_traceback(error) or "".join(traceback.format_exception(error))
        copy.add_note(WORKER_NOTE + lines.rstrip())
    return copy


if __name__ == "__main__":
    secrets.begin_worker()
    recording.set_up_worker(sys.argv[3])
    _serve(Connection(int(sys.argv[1])), parent=int(sys.argv[2]))
