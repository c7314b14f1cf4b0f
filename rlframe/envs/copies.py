"""Tests whether copies of an env can share a process or exist together, and chooses `env.workers`."""

import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from rlframe.config.schema import EnvSettings
from rlframe.envs.factory import Recipe
from rlframe.envs.host import Host, code_of, parts_of_code
from rlframe.envs.seeding import global_states, preserving_globals
from rlframe.envs.trials import EnvGenerators, Episode, RandomPlayer, build_and_play
from rlframe.envs.validation import EnvError
from rlframe.envs.workers import IsolatedHosts
from rlframe.errors import UsageError
from rlframe.snapshot.contents import Kind, kind_of
from rlframe.snapshot.tracking import ObjectWalk
from rlframe.system.resources import usable_cpus

log = logging.getLogger(__name__)

_MOST_STEPS, _MOST_SECONDS = 2_000, 1.0  # limits of the episode in which two copies are compared
_STEPS_TO_VALIDATE = 3
_CONFIRMATIONS = 8  # how often a disturbance must repeat, since an unseeded env can show one by chance
_DISTURBANCE = "A second one changed the first one's episode from another process, as through a shared file"
# A second copy counts as hanging after _SLOWDOWN times the first copy's duration, plus a fixed allowance.
_SLOWDOWN, _SECONDS_TO_SHARE, _SECONDS_TO_START = 10, 10.0, 30.0
# Workers pay off only for slow envs: a round trip costs about 0.3 ms, plus a little for each env's reply.
_COSTLY_STEP_SECONDS = 200e-6
_COSTLY_VECTOR_STEP_SECONDS = 1e-3
_TIMED_STEPS, _TIMED_SECONDS = 30, 0.5  # the limits of the trial that times a step
_MOST_WORKERS = 1024


Neighbour = Literal["absent", "idle", "first", "interleaved"]
"""What a second copy in the same process does while an env plays its episode."""


class TwoCopies(NamedTuple):
    """What `try_two_copies` found."""

    start_alike: bool = True
    """Whether both copies gave the same first observation for the same seed."""
    conflict: str | None = None
    """A sentence on why the second copy cannot be used while the first is open, if it cannot."""

    @property
    def is_silent(self) -> bool:
        """Whether the conflict raises no error, and only falsifies the episodes."""
        return self.conflict == _DISTURBANCE


class Workers(NamedTuple):
    processes: int
    is_forced: bool = False
    """Whether each env needs a process, since copies in one process would share a simulator."""


def choose_workers(recipe: Recipe, env: EnvSettings, callbacks: Sequence[Any] = ()) -> Workers:
    """Decides how many processes the training envs get. `callbacks` are the user's callback classes.

    With `env.n=1` no trial is run, since the simulator may allow no second instance.
    """
    if env.n == 1 or recipe.is_vector:
        return Workers(0 if env.workers == "auto" else env.workers)
    with closing(IsolatedHosts(replace(recipe, no_recording=True), f"a trial of {recipe.spec.id}")) as hosts:
        if env.workers == env.n:
            if hosts.has_users_code and env.restore != "reset" and _disturbs_from_afar(hosts, hosts, 1):
                raise one_instance_error(env, _DISTURBANCE)
            return Workers(env.n)
        if not (hosts.has_users_code and _share_a_simulator(hosts)):
            if env.workers != "auto":
                return Workers(env.workers)
            count = _workers_for_speed(hosts, env.n)
            return Workers(0 if count and _callbacks_access_envs(callbacks, recipe) else count)
        if conflict := try_two_copies(hosts, hosts, 1).conflict:
            raise one_instance_error(env, conflict)
    finding = f"Copies of {env.id} disturb each other within one process, as if they shared one simulator"
    if env.n > _MOST_WORKERS:
        raise UsageError(f"{finding}. Each needs a process, so set env.n to {_MOST_WORKERS:,} or less.")
    if env.workers != "auto":
        raise UsageError(f"env.workers={env.workers}: {finding}. Set env.workers={env.n}, or leave it out.")
    log.info(f"{finding}, so each gets a process of its own.")
    return Workers(env.n, is_forced=True)


def try_two_copies(first: IsolatedHosts, second: IsolatedHosts, rows: int, play: bool = True) -> TwoCopies:
    """Starts one copy of the env while another is open, each in its own process.

    Raises EnvError if the env breaks Gymnasium's API. Any other error is ignored here, because training will
    meet it again and show a clearer traceback.
    """
    arguments, began = (rows, _STEPS_TO_VALIDATE if play else None), time.monotonic()
    conflict = None
    try:
        with ExitStack() as stack:
            one = stack.enter_context(first.trial(build_and_play, *arguments))
            timeout = _SECONDS_TO_START + _SLOWDOWN * (time.monotonic() - began)
            try:
                two = stack.enter_context(second.trial(build_and_play, *arguments, timeout=timeout))
            except Exception as error:
                conflict = f"A second one failed with {type(error).__name__}: {error}"
        if conflict:
            with second.trial(build_and_play, *arguments):
                return TwoCopies(conflict=conflict)
        if play and _disturbs_from_afar(first, second, rows):
            conflict = _DISTURBANCE
        return TwoCopies(not play or one.start == two.start, conflict)
    except EnvError:
        raise
    except Exception:
        log.debug("A trial of the env failed.", exc_info=True)
        return TwoCopies()


def one_instance_error(env: EnvSettings, conflict: str) -> UsageError:
    return UsageError(
        f"{env.id} allows only one instance at a time. {conflict.rstrip('.')}.\n"
        "Each of env.n needs an instance, and so does evaluation. To train with one, add\n"
        "  env.n=1 'callbacks=[checkpoint,best_model]' callbacks.best_model.source=train\n"
        "and score the run afterwards with `eval`. If an argument such as a port or a folder gives a "
        "second instance, set it for evaluation in env.eval_kwargs."
    )


def _share_a_simulator(hosts: IsolatedHosts) -> bool:
    """Whether two copies in one process drive the same simulator.

    The sign is that a second copy changes the first copy's episode by playing during it, but not by playing
    before it. A reset clears a shared simulator, but not a counter that the copies share on purpose.
    """
    began = time.monotonic()
    try:
        with hosts.trial(play_beside_a_copy, "absent", _MOST_STEPS, _MOST_SECONDS) as alone:
            timeout = _SECONDS_TO_SHARE + _SLOWDOWN * (time.monotonic() - began)
    except Exception:  # training meets the same error, with a plainer traceback
        return False

    steps = alone.steps + (alone.end == "refused")

    def play(neighbour: Neighbour) -> tuple:
        with hosts.trial(play_beside_a_copy, neighbour, steps, timeout=timeout) as episode:
            return _outcome(episode)

    try:
        if (during := play("interleaved")) == _outcome(alone):
            return False
        parts = zip(play("idle"), play("first"), during, play("interleaved"), strict=True)
    except Exception:  # the env raised, crashed or hung, which it did not do alone
        log.debug("Two copies of the env failed in one process.", exc_info=True)
        return True
    return any(idle == after != mixed == again for idle, after, mixed, again in parts)


def _disturbs_from_afar(first: IsolatedHosts, second: IsolatedHosts, rows: int) -> bool:
    """Whether a copy in another process drives the same simulator, through a file or a server.

    The sign is the same as in `_share_a_simulator`.
    """

    def play(neighbour: Neighbour) -> tuple:
        with _player(first, rows, 0, timeout) as one, _player(second, rows, 1, timeout) as other:
            if neighbour == "first":
                other("reset", 1)
                other("finish", steps)
            one("reset", 0)
            if neighbour == "interleaved":
                other("reset", 1)
                for power in range(steps.bit_length()):  # ever longer turns, since each costs a round trip
                    other("finish", min(2**power, steps))
                    one("finish", min(2**power, steps))
            return _outcome(one("finish", steps))

    began = time.monotonic()
    try:
        with _player(first, rows, 0) as player:
            player("reset", 0)
            alone = player("finish", _MOST_STEPS, _MOST_SECONDS)
        steps = alone.steps + (alone.end == "refused")
        timeout = _SECONDS_TO_START + _SLOWDOWN * (time.monotonic() - began)
        if (during := play("interleaved")) == _outcome(alone):
            return False
        parts = [index for index, part in enumerate(_outcome(alone)) if part != during[index]]
        for _ in range(_CONFIRMATIONS):
            after, again = play("first"), play("interleaved")
            if not (parts := [i for i in parts if _outcome(alone)[i] == after[i] != again[i] == during[i]]):
                return False
    except Exception:  # training meets the same error, with a plainer traceback
        log.debug("A trial of two copies failed.", exc_info=True)
        return False
    return True


def _outcome(episode: Episode) -> tuple:
    """The parts of an episode that are compared. Infos are left out, since they may hold timings."""
    return episode.observations, episode.scores, (episode.steps, episode.end)


@contextmanager
def _player(
    hosts: IsolatedHosts, rows: int, seed: int, timeout: float | None = None
) -> Iterator[Callable[..., Any]]:
    """Builds an env in a new host, and yields a function that calls a method of its `RandomPlayer`."""
    with closing(hosts.new_host()) as host:

        def call(method: str, *args: Any) -> Any:
            with preserving_globals():
                host.send("apply", _call_player, rows, seed, method, args)
                return host.receive(timeout)

        yield call


def _call_player(host: Host, rows: int, seed: int, method: str, args: tuple) -> Any:
    """Runs in the host's process. The first call builds the env, and leaves its player on the host."""
    with warnings.catch_warnings(action="ignore"):
        if "player" not in vars(host):
            host.build(range(rows), seed)
            vars(host)["player"] = RandomPlayer(host, action_seed=seed)
        return getattr(vars(host)["player"], method)(*args)


def _callbacks_access_envs(callbacks: Sequence[Any], recipe: Recipe) -> bool:
    """Whether the callbacks' code mentions `envs`, or a class or global that the env's code also uses.

    Such callbacks need the envs in this process, because their changes would never reach a worker.
    """
    roots = {f"callback{index}": callback for index, callback in enumerate(callbacks)}
    of_the_env = ObjectWalk(parts_of_code(recipe), {}, {}).tracked
    for key, ours in ObjectWalk(roots, {}, {}).tracked.items():
        theirs = of_the_env.get(key)
        if ours and ours.kind is Kind.MODULE:
            names = set(ours.names_in_use or ())
            shared = names.intersection(theirs.names_in_use or () if theirs else (), ours.value)
            if "envs" in names or any(kind_of(ours.value[name]) is Kind.ATOM for name in shared):
                return True
        elif ours and theirs and ours.kind is not Kind.FUNCTION:
            return True
    return False


def _workers_for_speed(hosts: IsolatedHosts, n: int) -> int:
    """The number of workers that makes these envs step faster, or 0 if workers would not help."""
    if (most := min(n, usable_cpus())) < 2:
        return 0
    try:
        (host,) = hosts.acquire([0])
        with closing(host), preserving_globals():
            step = host.ask("apply", _median_step_seconds)
    except Exception:  # training meets the same error, with a plainer traceback
        return 0
    # An env that uses process-wide state is not timed: the timing would then decide what is learned.
    return most if step and step >= _COSTLY_STEP_SECONDS and step * n >= _COSTLY_VECTOR_STEP_SECONDS else 0


def play_beside_a_copy(host: Host, neighbour: Neighbour, steps: int, seconds: float = math.inf) -> Episode:
    """Plays an env's first episode while a second copy in the same process acts as `neighbour` says.

    The generators are put back after the second copy's calls, since sharing only those does no harm.
    """
    with warnings.catch_warnings(action="ignore"), closing(Host(host.recipe)) as other_host:
        host.build(range(1), 0)
        player, generators = RandomPlayer(host), EnvGenerators(host)
        if neighbour == "absent":
            player.reset(0)
            return player.finish(steps, seconds)
        with generators.preserved():
            other_host.build(range(1), 1)
            other = RandomPlayer(other_host, action_seed=1)
            if neighbour == "first":
                other.reset(1)
                other.finish(steps)
        player.reset(0)
        if neighbour != "interleaved":
            return player.finish(steps)
        generators = EnvGenerators(host)  # the reset may have made more
        with generators.preserved():
            other.reset(1)
        while not player.episode.end and player.episode.steps < steps:
            if not other.episode.end:
                with generators.preserved():
                    other.step()
            player.step()
        return player.episode


def _median_step_seconds(host: Host) -> float | None:
    """Times a few random steps. Returns None if the env must not be moved to a worker.

    That is so if it uses the global generators or state on a class or module, or refuses sampled actions.
    """
    env, before, code = (host.gym_envs() or [])[0], global_states(), code_of(host.recipe)
    durations: list[float] = []
    env.reset(seed=0)
    env.action_space.seed(0)
    with suppress(Exception):
        while len(durations) < _TIMED_STEPS and sum(durations) < _TIMED_SECONDS:
            action, start = env.action_space.sample(), time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            durations.append(time.perf_counter() - start)
            if terminated or truncated:
                env.reset()
    is_independent = global_states() == before and not code.save(only=[None])["shares_state"]
    return statistics.median(durations) if durations and is_independent else None
