"""How to reach an env's different tasks, and how long its episodes last: what evaluation has to know.

Each evaluation episode has a new env. If the seed alone does not decide an episode, as when each reset takes
the next row of a dataset, all those envs would play the same first task.
"""

from collections.abc import Sequence
from enum import Enum, auto

from rlframe.envs.isolated import IsolatedHosts
from rlframe.envs.trials import Episode, play_episodes

_MOST_STEPS = 1_000  # of each episode that is compared


class NextTask(Enum):
    """What takes an env to another task."""

    SEED = auto()
    RESET = auto()
    UNSEEDED_RESET = auto()
    """A reset with a seed goes back to the first task."""
    EPISODE = auto()
    """Only playing does, so evaluation plays its episodes in turn in one env."""


def find_next_task(hosts: IsolatedHosts, rows: int, episodes: int) -> NextTask:
    """Compares an env's first episode with later ones up to `episodes`, for the same seed and actions."""

    def play(*plan: Sequence[int | None]) -> list[Episode | None]:
        with hosts.trial(play_episodes, rows, plan, _MOST_STEPS) as played:
            return list(played)

    skips = sorted({1, min(2, episodes - 1), episodes - 1})
    # A later episode follows the env's own reset at the end of the one before, which also counts as a skip.
    first, *later, other_seed, unseeded = play([0], [0], [0, 0], [0] * episodes, [1], [0, None])
    if first is None:
        return NextTask.SEED
    if any(episode not in (None, first) for episode in later):
        if any(play([0] * (count + 1))[0] not in (None, first) for count in skips):
            return NextTask.RESET
        if any(_differ(first, episode) for episode in later) and not hosts.recipe.is_vector:
            return NextTask.EPISODE
    if not _differ(first, other_seed) and _differ(first, unseeded) and not hosts.recipe.is_vector:
        return NextTask.UNSEEDED_RESET
    return NextTask.SEED


def find_own_limit(hosts: IsolatedHosts, rows: int, longer_than: int, most_steps: int) -> int | None:
    """The length of an episode of random actions, if it ends at a limit that the env does not declare."""
    with hosts.trial(play_episodes, rows, [[0]], most_steps) as (episode,):
        if episode and (episode.end == "truncated" or (episode.end and episode.steps > longer_than)):
            return int(episode.steps)
    return None


def _differ(first: Episode, other: Episode | None) -> bool:
    """In what the policy sees or scores."""
    return other is not None and (first.observations, first.scores) != (other.observations, other.scores)
