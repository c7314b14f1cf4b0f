"""Adapts Gymnasium's VectorEnv, in each autoreset mode, to reset in the step that ends an episode.

In the mode NEXT_STEP an env spends its next step on the reset. If a row can be reset by itself, the adapter
does that at once instead. Otherwise it marks the step with RESET_STEP, and a built-in callback keeps the step
out of the training data.
"""

import copy
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rlframe.envs.factory import Recipe
from rlframe.envs.host import TERMINAL_MASK
from rlframe.envs.hybrid import HybridActions, is_hybrid
from rlframe.envs.spaces import batch, row_of, select_rows
from rlframe.envs.validation import FIVE_VALUES, EnvError, describe_value
from rlframe.envs.vector.base import RESET_STEP, HostedVector, Step, as_numpy
from rlframe.errors import UsageError

_LAST_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
_DECLARE_MODE = 'Set metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows.'
_STATELESS_WRAPPERS = ("vectorize_", "array_conversion", "numpy_to_torch", "jax_to_", "dict_info_to_list")


class RawRewards(VectorWrapper):
    """Keeps the latest rewards from beneath the wrappers that clip or normalise them."""

    rewards: np.ndarray | None = None

    def step(self, actions: Any) -> Any:
        reply = self.env.step(actions)
        rewards = np.array(as_numpy(reply[1]), np.float64)
        self.rewards = rewards.reshape(-1) if rewards.size == self.num_envs else None
        return reply


class GymnasiumVector(HostedVector):
    def __init__(self, made: VectorEnv, recipe: Recipe) -> None:
        _prevent_info_truncation(made.unwrapped)
        self._raw = RawRewards(made) if recipe.wrappers else None
        super().__init__(env := recipe.wrap(self._raw or made), recipe.spec.id)
        self._is_seeded_for_good = recipe.takes_seed and _comes_from(made, "envpool")
        if _comes_from(made, "supersuit") and not recipe.wrappers:  # SuperSuit declares one agent's spaces
            self.observation_space, self.action_space = env.observation_space, env.action_space
        elif hasattr(env, "single_observation_space") and hasattr(env, "single_action_space"):
            self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        else:
            finding = f"{self.id} lacks single_observation_space or single_action_space"
            raise EnvError(finding, "Set them to the spaces of one of its envs.")
        self._declared_mode = self._find_mode()
        self._mode = self._declared_mode or AutoresetMode.NEXT_STEP
        if self._declared_mode is None:
            self.warnings.append(
                f"{self.id} is taken to reset in the step after an episode ends. {_DECLARE_MODE}"
            )
        self.has_reset_steps = self._mode is AutoresetMode.NEXT_STEP and not self._can_reset_rows()
        self._resetting: np.ndarray | None = None
        self._device: str | None = None
        self._reports_terminal_mask = recipe.reports_terminal_mask and self.has_attr([0], "action_masks")[0]

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, list[dict[str, Any]]]:
        given, info = self._reset(seed=None if self._is_seeded_for_good else seed, options=options or None)
        first = next(iter(given.values()), None) if isinstance(given, Mapping) else given
        self._device = str(first.device) if hasattr(first, "detach") else None  # type: ignore[union-attr]
        self._resetting = None
        self._start_episodes()
        return self._observations(given), self._split(info)

    def step(self, actions: np.ndarray) -> Step:
        given, rewards, terminated, truncated, info = self._step(actions)
        observations, rewards = self._observations(given), self._rewards(rewards, actions)
        terminated = self._per_env(terminated, "terminations", bool)
        dones, infos = terminated | self._per_env(truncated, "truncations", bool), self._split(info)
        self._score(rewards, None if self._raw is None else self._raw.rewards)
        reset_infos: dict[int, dict[str, Any]] = {}
        resetting, self._resetting = self._resetting, None
        if resetting is not None:
            self._check_reset_step(rewards[resetting], dones[resetting])
            dones[resetting] = False
        if (ended := dones.nonzero()[0]).size:
            if self._mode is AutoresetMode.SAME_STEP and not terminated[ended].all():
                self._refuse_overwritten_final_obs(given, info)
            reset_infos = self._finish_episodes(ended, terminated, observations, infos, actions)
        if resetting is not None:
            self._start_episodes(resetting)
            rewards[resetting], dones[resetting] = 0.0, True
            for row in resetting.tolist():
                reset_infos[row] = infos[row]
                infos[row] = {RESET_STEP: True, "terminal_observation": row_of(observations, row)}
        return observations, rewards.astype(np.float32), dones, infos, reset_infos

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        if envs := self.sub_envs():
            if envs[0].has_wrapper_attr(name):
                return [envs[index].get_wrapper_attr(name) for index in indices]
        elif isinstance(self.env.unwrapped, AsyncVectorEnv) and self._workers_have(name):
            values = self.env.unwrapped.call("get_wrapper_attr", name)
            return [values[index] for index in indices]
        return [getattr(self._holder_of(name), name) for _ in indices]

    def set_attr(self, indices: Sequence[int], name: str, value: Any) -> None:
        holder, envs = self._holder_of(name), self.sub_envs()
        if envs and (envs[0].has_wrapper_attr(name) or not hasattr(holder, name)):
            for index in indices:
                envs[index].set_wrapper_attr(name, value)
            return
        self._refuse_some_rows(indices, f"set_attr({name!r})")
        if isinstance(bare := self.env.unwrapped, AsyncVectorEnv) and self._workers_have(name):
            bare.set_attr(name, [value] * self.num_envs)
        else:
            setattr(holder, name, value)

    def env_method(self, indices: Sequence[int], name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        if (envs := self.sub_envs()) and envs[0].has_wrapper_attr(name):
            return [envs[index].get_wrapper_attr(name)(*args, **kwargs) for index in indices]
        if name == "render":
            return self._frames(self._render(), indices)
        if name not in ("compute_reward", "action_masks"):
            self._refuse_some_rows(indices, f"env_method({name!r})")
        if isinstance(bare := self.env.unwrapped, AsyncVectorEnv) and self._workers_have(name):
            results = bare.call(name, *args, **kwargs)
            return [results[index] for index in indices]
        result = as_numpy(getattr(self._holder_of(name), name)(*args, **kwargs))
        return [result[index] if name == "action_masks" else result for index in indices]

    def layers(self) -> list[Any]:
        layers = [self.env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        return layers

    def has_independent_rows(self) -> bool:
        bare = self.env.unwrapped
        return _supports_reset_mask(bare) or _is_gymnasiums_cartpole(bare) or _comes_from(bare, "envpool")

    def _render(self) -> Any:
        return self.env.render()

    def _reset(self, **arguments: Any) -> tuple[Any, Any]:
        reply = self.env.reset(**arguments)
        if not (isinstance(reply, tuple) and len(reply) == 2):
            finding = f"{self.id}: reset must return two values, and returned {describe_value(reply)}"
            raise EnvError(finding, "Return (observations, infos).")
        return reply

    def _step(self, actions: np.ndarray) -> Any:
        if is_hybrid(self.action_space):
            if self._device:
                finding = f"{self.id} takes tensors, and hybrid actions are given as NumPy arrays"
                raise EnvError(finding, "Wrap it so that it takes and gives NumPy arrays.")
            actions = HybridActions(self.action_space).as_batch(actions)
        elif self._device:
            actions = sys.modules["torch"].tensor(actions, device=self._device)
        reply = self.env.step(actions)
        if not (isinstance(reply, tuple) and len(reply) == 5):
            finding = f"{self.id}: step must return {FIVE_VALUES}, and returned {describe_value(reply)}"
            raise EnvError(finding, "Give each of them a row for each env.")
        return reply

    def _finish_episodes(
        self, ended: np.ndarray, terminated: np.ndarray, observations: Any, infos: list[dict], actions: Any
    ) -> dict[int, dict[str, Any]]:
        """Fills in the infos of the rows that have `ended`, and resets those rows where that is possible.

        Writes the next episodes' first observations into `observations`. Returns the infos of the resets, by
        row.
        """
        rows, reset_infos = ended.tolist(), {}
        has_reset = self._mode is AutoresetMode.SAME_STEP or self._has_reset_already(
            infos, observations, rows[0]
        )
        ends = zip(rows, terminated[ended].tolist(), self._end_episodes(ended), strict=True)
        for row, is_terminal, episode in ends:
            if has_reset:
                infos[row], reset_infos[row] = self._split_final_info(infos[row], is_terminal)
            else:
                infos[row]["terminal_observation"] = row_of(observations, row)
            info = infos[row]
            info["TimeLimit.truncated"] = not is_terminal
            info["episode"] = theirs | episode if type(theirs := info.get("episode")) is dict else episode
        if has_reset:
            return reset_infos
        if self._reports_terminal_mask and (cut := ended[~terminated[ended]].tolist()):
            for row, mask in zip(cut, self.env_method(cut, "action_masks", (), {}), strict=True):
                infos[row][TERMINAL_MASK] = np.array(mask, bool)
        if not self.has_reset_steps:
            return self._reset_rows(ended, observations)
        if len(rows) < self.num_envs:
            self._resetting = ended
            return {row: {} for row in rows}
        given, rewards, terminated, truncated, info = self._step(actions)  # all rows spend it on a reset
        terminated = self._per_env(terminated, "terminations", bool)
        dones = terminated | self._per_env(truncated, "truncations", bool)
        self._check_reset_step(self._rewards(rewards, actions), dones)
        _put_rows(observations, ended, self._observations(given))
        return dict(enumerate(self._split(info)))

    def _has_reset_already(self, infos: list[dict], observations: Any, row: int) -> bool:
        """Whether the info holds a last observation other than the current one, whatever mode is declared."""
        for key in infos[row].keys() & _LAST_OBSERVATION:
            if infos[row][key] is not None:
                return not _are_equal(self._one_observation(infos[row][key]), row_of(observations, row))
        return False

    def _refuse_overwritten_final_obs(self, observations: Any, info: Any) -> None:
        for key in info.keys() & _LAST_OBSERVATION if isinstance(info, Mapping) else ():
            last, first = as_numpy(info[key]), as_numpy(observations)
            if type(last) is type(first) is np.ndarray and np.shares_memory(last, first):
                raise EnvError(
                    f'{self.id}: info["{key}"] is the array that its reset has written over',
                    "Copy the last observations before the reset.",
                )

    def _one_observation(self, given: Any) -> Any:
        return row_of(self._observations(_one_row(as_numpy(given)), 1), 0)

    def _split_final_info(
        self, info: dict[str, Any], is_terminal: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Separates the info of the last step from that of the reset, which the mode SAME_STEP merges."""
        found = [info.pop(key) for key in _LAST_OBSERVATION if key in info]
        final = info.pop("final_info", None)
        last, first = (info, {}) if final is None else (info | final, info)
        if found and found[0] is not None:
            last["terminal_observation"] = self._one_observation(found[0])
        elif not is_terminal:
            self._refuse_truncation("final_obs")
        return last, first

    def _reset_rows(self, ended: np.ndarray, observations: Any) -> dict[int, dict[str, Any]]:
        """Resets only the rows that have `ended`, and writes their new observations into `observations`."""
        bare: Any = self.env.unwrapped
        infos: Any
        rows = ended.tolist()
        if _is_gymnasiums_cartpole(self.env):  # its reset takes no mask, so this does the same by hand
            bare.state[:, ended] = first = bare.np_random.uniform(bare.low, bare.high, (4, len(rows)))
            bare.steps[ended], bare.prev_done[ended], observations[ended] = 0, False, first.T
            return {row: {} for row in rows}
        if type(self.env) is SyncVectorEnv and hasattr(bare, "_autoreset_envs"):
            # This is quicker than a reset with a mask, which would batch the observations of all rows.
            given, infos = zip(*(bare.envs[row].reset() for row in rows), strict=True)
            bare._autoreset_envs[ended] = False
            _put_rows(observations, ended, batch(self.observation_space, given))
            return dict(zip(rows, infos, strict=True))
        mask = np.zeros(self.num_envs, bool)
        mask[ended] = True
        given, info = self._reset(options={"reset_mask": mask})
        if _comes_from(bare, "envpool"):  # EnvPool returns only the rows that it has reset
            _put_rows(observations, info["env_id"], self._observations(given, len(rows)))
            return dict(zip(info["env_id"].tolist(), _split(info, len(rows)), strict=True))
        fresh, infos = self._observations(given), self._split(info)
        if not _supports_reset_mask(bare) and not _are_equal(
            select_rows(fresh, ~mask), select_rows(observations, ~mask)
        ):
            raise EnvError(
                f'{self.id} changed the observations of envs that options["reset_mask"] did not name',
                "In the mode DISABLED, reset must leave those envs as they are.",
            )
        _put_rows(observations, ended, select_rows(fresh, ended))
        return {row: infos[row] for row in rows}

    def _check_reset_step(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Refuses an env that was assumed to follow NEXT_STEP, if its reset step looks like a real one."""
        if self._declared_mode is None and (rewards.any() or dones.any()):
            raise EnvError(
                f"{self.id} did not spend the step after an episode's end on a reset", _DECLARE_MODE
            )

    def _find_mode(self) -> AutoresetMode | None:
        bare = self.env.unwrapped
        if _comes_from(bare, "supersuit"):
            return AutoresetMode.SAME_STEP
        # Some envs write to the metadata that all vector envs inherit, so that says nothing about this one.
        metadata = {} if self.env.metadata is VectorEnv.metadata else self.env.metadata
        mode = metadata.get("autoreset_mode", getattr(bare, "autoreset_mode", None))
        try:
            return None if mode is None else AutoresetMode(mode)
        except ValueError:
            raise EnvError(f"{self.id} declares the autoreset mode {mode!r}", _DECLARE_MODE) from None

    def _can_reset_rows(self) -> bool:
        """Whether single rows can be reset at once. A stateful wrapper relies on seeing the reset step."""
        *wrappers, bare = (layer for layer in self.layers() if layer is not self._raw)
        modules = [type(each).__module__.removeprefix("gymnasium.wrappers.vector.") for each in wrappers]
        if _is_gymnasiums_cartpole(self.env) or (_comes_from(bare, "envpool") and bare is self.env):
            return True
        if isinstance(bare, AsyncVectorEnv) and not bare.shared_memory:
            return False  # its workers would reset once more in the next step
        return _supports_reset_mask(bare) and all(
            module.startswith(_STATELESS_WRAPPERS) for module in modules
        )

    def _split(self, info: Any) -> list[dict[str, Any]]:
        if isinstance(info, Mapping):
            return _split(info, self.num_envs)
        if isinstance(info, list | tuple) and len(info) == self.num_envs:
            return [dict(each) for each in info]
        raise EnvError(
            f"{self.id}: infos must be a dict, and are {describe_value(info)}", "Return {} for none."
        )

    def _holder_of(self, name: str) -> Any:
        return next((layer for layer in self.layers() if hasattr(layer, name)), self.env.unwrapped)

    def _workers_have(self, name: str) -> bool:
        """Whether AsyncVectorEnv's envs have the attribute. Reading a missing one kills its workers."""
        return all(self.env.unwrapped.call("has_wrapper_attr", name))

    def _refuse_some_rows(self, indices: Sequence[int], call: str) -> None:
        if len(set(indices)) < self.num_envs:
            raise UsageError(f"{call} reaches all the envs of {self.id} at once. Leave out indices.")


class AtariVector(GymnasiumVector):
    """Adds to ALE's vector env what `env.atari` promises: clipped rewards, and `done` at a lost life."""

    def __init__(self, made: VectorEnv, recipe: Recipe) -> None:
        super().__init__(made, recipe)
        self._lives = np.zeros(self.num_envs, np.int64)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, list[dict[str, Any]]]:
        self._newest, infos = super().reset(seed, options)
        self._lives[:] = [info["lives"] for info in infos]
        return self._newest.copy(), infos

    def step(self, actions: np.ndarray) -> Step:
        self._newest, rewards, dones, infos, reset_infos = super().step(actions)
        lives = np.array([(reset_infos.get(row) or info).get("lives", 0) for row, info in enumerate(infos)])
        for row in np.flatnonzero((lives < self._lives) & (lives > 0) & ~dones).tolist():
            dones[row], infos[row]["terminal_observation"] = True, row_of(self._newest, row)
        self._lives[:] = lives
        return self._newest.copy(), np.sign(rewards), dones, infos, reset_infos

    def _render(self) -> Any:
        """ALE's vector env cannot render, so this returns the newest frame that the policy sees."""
        frames = self._newest[:, -1]
        return frames if frames.ndim == 4 else np.repeat(frames[..., None], 3, axis=-1)


def _split(info: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Converts Gymnasium's dict of arrays, each with a mask under `_key`, to a dict for each env."""
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, given in info.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        if (mask := info.get(f"_{key}")) is None and key == "episode":  # SB3 would count it at every step
            continue
        rows = range(count) if mask is None else np.flatnonzero(as_numpy(mask)).tolist()
        if isinstance(given, Mapping):
            values: Any = _split(given, count)
        elif np.shape(given := _as_array(given))[:1] != (count,):  # one value for all
            values = [copy.copy(given)] * count
        else:
            values = given.tolist() if given.ndim == 1 else given.copy()
        for row in rows:
            infos[row][key] = values[row]
    return infos


def _as_array(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return np.fromiter(value, object, len(value))
    return np.asarray(as_numpy(value)) if getattr(value, "ndim", 0) else value


def _one_row(observation: Any) -> Any:
    if isinstance(observation, Mapping):
        return {key: _one_row(part) for key, part in observation.items()}
    return [observation]


def _put_rows(observations: Any, rows: np.ndarray, values: Any) -> None:
    if isinstance(observations, dict):
        for key, part in observations.items():
            part[rows] = values[key]
    else:
        observations[rows] = values


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(np.array_equal(part, second[key]) for key, part in first.items())
    return bool(np.array_equal(first, second))


def _comes_from(env: Any, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(env.unwrapped).__mro__)


def _supports_reset_mask(bare: VectorEnv) -> bool:
    return type(bare) in (SyncVectorEnv, AsyncVectorEnv) or type(bare).__module__ == "ale_py.vector_env"


def _is_gymnasiums_cartpole(env: VectorEnv) -> bool:
    return type(env).__module__ == "gymnasium.envs.classic_control.cartpole"


def _prevent_info_truncation(bare: VectorEnv) -> None:
    """Makes SyncVectorEnv and AsyncVectorEnv gather their envs' infos without loss.

    They give each key the dtype of the first env's value, so after a cost of 0, another env's 0.7 would
    become 0.
    """
    if isinstance(bare, SyncVectorEnv | AsyncVectorEnv):
        vars(bare)["_add_info"] = partial(_add_info, bare)


def _add_info(bare: VectorEnv, gathered: dict[str, Any], info: dict[str, Any], row: int) -> dict[str, Any]:
    for key, value in info.items():
        if key == "final_obs":  # the reset comes next, and may write to the same array
            info = info | {key: copy.deepcopy(value)}
        elif type(held := gathered.get(key)) is np.ndarray and held.dtype.kind in "biu":
            dtype = np.asarray(value).dtype
            if dtype.kind not in ("b", held.dtype.kind):
                gathered[key] = held.astype(np.result_type(held, dtype) if dtype.kind in "iuf" else object)
    return type(bare)._add_info(bare, gathered, info, row)
