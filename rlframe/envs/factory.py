"""Turns the env settings into a `Recipe`, from which any process can make the env."""

import builtins
import copy
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from rlframe.config.presets import is_atari
from rlframe.config.python_objects import find_env
from rlframe.config.schema import EnvSettings
from rlframe.config.secrets import reveal
from rlframe.config.targets import (
    check_arguments,
    factory,
    import_module,
    instantiate_within,
    locate,
    require_extra,
)
from rlframe.envs.validation import PORTING, explain_creation
from rlframe.envs.wrappers import SeedEveryReset
from rlframe.errors import UsageError, did_you_mean
from rlframe.runs.inputs.recording import note_env_package

log = logging.getLogger(__name__)

NO_RECORDING_VARIABLE = "RLFRAME_NO_RECORDING"
"""`check` sets this environment variable, so that even its training envs write no monitor or video files."""

_MONITOR_SUFFIX = "monitor.csv"  # SB3 ends the name of every Monitor's and VecMonitor's file with it
_VIDEO_TRIGGERS = ("episode_trigger", "step_trigger", "record_video_trigger")
_TAKEN_BY_MAKE = ("max_episode_steps", "disable_env_checker")


@dataclass(frozen=True)
class Recipe:
    """All that a process needs in order to make one env and wrap it.

    It holds the spec rather than the id, because a worker does not know the envs that this process has
    registered.
    """

    spec: EnvSpec
    kwargs: dict[str, Any]
    wrappers: list[Callable[[Any], Any]]
    is_vector: bool = False
    """Whether the entry point takes `num_envs`. If so, `wrappers` are Gymnasium's vector wrappers."""
    is_atari: bool = False
    may_give_nan: bool = False
    """Whether to allow NaN in observations, because one of `env.vec_wrappers` may replace it."""
    no_recording: bool = False
    """Whether Monitors and video recorders must write no files, as in evaluation and in trials."""
    step_timeout: float | None = None
    reports_terminal_mask: bool = False
    """Whether a truncated episode's last info gets the env's `action_masks()`, from before the reset."""

    def make(self) -> gym.Env:
        """Makes a single env, without `wrappers`."""
        try:
            with _mujoco_warning_once():
                return self._create(gym.make, self.spec, **copy.deepcopy(self.kwargs))
        except (TypeError, AttributeError, AssertionError) as error:
            explain_creation(self.spec.id, error)
            raise

    def make_vector(self, num_envs: int, seed: int) -> Any:
        kwargs = copy.deepcopy(self.kwargs) | ({"seed": seed} if self.takes_seed else {})
        if self.is_atari:
            kwargs.pop("render_mode", None)  # ALE's vector env cannot render, so AtariVector does
        return self._create(creator_of(self.spec), num_envs=num_envs, **kwargs)

    def wrap(self, env: Any, between: Callable[[Any], Any] = lambda env: env) -> Any:
        """Applies `wrappers`, and `between` to the env that lies between each two of them."""
        for depth, wrapper in enumerate(copy.deepcopy(self.wrappers)):
            env = self._create(wrapper, between(env) if depth else env)
        return env

    def _create(self, create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return without_recording(create, *args, **kwargs) if self.no_recording else create(*args, **kwargs)

    @property
    def takes_seed(self) -> bool:
        """Whether to pass `seed` to the factory. EnvPool's envs, for one, cannot be seeded later."""
        return "seed" in inspect.signature(creator_of(self.spec)).parameters and "seed" not in self.kwargs

    @property
    def max_episode_steps(self) -> int | None:
        limit = self.kwargs.get("max_episode_steps") or self.spec.max_episode_steps
        return limit if limit and limit > 0 else None


@cache
def _warn_once(text: str) -> None:
    log.warning("MuJoCo says: %s", text)


@contextmanager
def _mujoco_warning_once() -> Iterator[None]:
    """Logs each MuJoCo warning once. Otherwise it would repeat for every evaluation episode's new env."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None or mujoco.get_mju_user_warning():
        yield
        return
    mujoco.set_mju_user_warning(_warn_once)
    try:
        yield
    finally:
        if mujoco.get_mju_user_warning() is _warn_once:  # the env may have set a handler of its own
            mujoco.set_mju_user_warning(None)


def creator_of(spec: EnvSpec) -> Callable[..., Any]:
    return spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))


def make_recipe(settings: EnvSettings, *, for_eval: bool = False) -> Recipe:
    """Finds the env, and checks its arguments and wrappers. `for_eval` adds `env.eval_kwargs`."""
    settings = settings.model_copy(update={"id": reveal(settings.id)})
    spec = _find_spec(settings.id)
    if spec.vector_entry_point and (settings.vector or spec.entry_point is None):
        spec = _as_vector(spec)
    creator = creator_of(spec)
    is_vector = spec.entry_point is spec.vector_entry_point or _is_vector_factory(spec, settings.vector)
    if settings.vector and not is_vector:
        newer = " ALE has one for its v5 ids, such as ALE/Pong-v5." if is_atari(settings.id) else ""
        raise UsageError(
            f"env.vector=true: {settings.id} has no vector implementation of its own.{newer} "
            "Leave the setting out, and env.n copies run side by side."
        )
    is_ale = is_vector and getattr(creator, "__module__", None) == "ale_py.vector_env"
    kwargs: dict[str, Any] = {}
    for key in ("kwargs", "eval_kwargs") if for_eval else ("kwargs",):
        given = getattr(settings, key)
        taken = _TAKEN_BY_MAKE if not is_vector else ["render_mode"] * (is_ale and settings.atari)
        check_arguments(creator, given.keys() - taken, f"env.{key}")
        kwargs |= instantiate_within(given)
    _check_required(
        creator, {*kwargs, *spec.kwargs, *(("num_envs", "seed") if is_vector else ())}, settings.id
    )
    if isinstance(limit := kwargs.get("max_episode_steps"), float) and limit.is_integer():
        kwargs["max_episode_steps"] = int(limit)
    wrappers = [factory(wrapper, "env.wrappers", positional=1) for wrapper in settings.wrappers]
    recipe = Recipe(spec, kwargs, wrappers, is_vector, may_give_nan=bool(settings.vec_wrappers))
    no_recording = for_eval or is_recording_disabled()
    recipe = replace(recipe, no_recording=no_recording, step_timeout=settings.step_timeout)
    if for_eval:
        recipe = replace(recipe, wrappers=_without_video_recorders(wrappers))
    if is_vector:
        return _for_vector_env(recipe, settings, is_ale)
    if settings.atari:
        require_extra("atari", ["ale_py", "cv2"], "env.atari")
        from stable_baselines3.common.atari_wrappers import AtariWrapper

        kwargs.setdefault("frameskip", 1)  # the wrapper skips frames, and must see each one
        recipe.wrappers.insert(0, AtariWrapper)
    if settings.seed_resets:
        recipe.wrappers.insert(0, SeedEveryReset)
    return recipe


def _as_vector(spec: EnvSpec) -> EnvSpec:
    return replace(spec, entry_point=spec.vector_entry_point)  # type: ignore[arg-type]


def _is_vector_factory(spec: EnvSpec, is_asked_for: bool) -> bool:
    """Whether the entry point makes a vector env. `is_asked_for` is the setting `env.vector`."""
    creator = creator_of(spec)
    num_envs = inspect.signature(creator).parameters.get("num_envs")
    if num_envs is None:
        return False
    if isinstance(creator, type):
        return issubclass(creator, VectorEnv) or not issubclass(creator, gym.Env)
    # `gymnasium.make` calls a registered function without num_envs, and expects one env of it.
    works_with_make = gym.registry.get(spec.id) is spec and num_envs.default is not num_envs.empty
    return is_asked_for or not works_with_make


def _check_required(creator: Callable[..., Any], given: set[str], env_id: str) -> None:
    for name, argument in inspect.signature(creator).parameters.items():
        is_named = argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        if is_named and argument.default is argument.empty and name not in given:
            count = " If that is the number of envs in a vector env, name it num_envs." * ("n_env" in name)
            raise UsageError(f"{env_id} needs the argument {name}. Add env.kwargs.{name}=VALUE.{count}")


def _for_vector_env(recipe: Recipe, settings: EnvSettings, is_ale: bool) -> Recipe:
    """Refuses the settings that only single envs support, and adds the registered default arguments."""
    spec, subject = recipe.spec, f"{settings.id}, which is a vector env"
    if "num_envs" in recipe.kwargs:
        raise UsageError(f"env.kwargs.num_envs: {settings.id} gets num_envs from env.n. Set env.n.")
    if settings.workers not in ("auto", 0, 1):
        raise UsageError(
            f"env.workers={settings.workers} cannot split {subject}. Set it to 0, or to 1 for a process "
            "of its own. To use several cores, have a factory return a gymnasium.vector.AsyncVectorEnv."
        )
    for key, is_set in {"seed_resets": settings.seed_resets, "atari": settings.atari and not is_ale}.items():
        if is_set:
            raise UsageError(f"env.{key} wraps single envs, and not {subject}. Set env.{key}=false.")
    for wrapper in (getattr(each, "func", each) for each in recipe.wrappers):
        if isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
            name = wrapper.__name__
            fix = "Apply it to each env inside a factory, or use a gymnasium.vector.VectorWrapper."
            if wrapper.__module__.startswith("gymnasium.") and hasattr(gym.wrappers.vector, name):
                fix = f"Use gymnasium.wrappers.vector.{name}."
            raise UsageError(f"env.wrappers: {name} wraps single envs, and not {subject}. {fix}")
    if spec.additional_wrappers:
        raise UsageError(f"{settings.id} is registered with wrappers for single envs. Set env.vector=false.")
    defaults = dict(spec.kwargs)
    if spec.max_episode_steps:
        defaults["max_episode_steps"] = spec.max_episode_steps
    if is_ale:  # AtariVector clips the rewards after scoring them, and env.frame_stack stacks the frames
        defaults |= {"reward_clipping": False, "stack_num": 1}
    return replace(recipe, kwargs=defaults | recipe.kwargs, is_atari=is_ale and settings.atari)


def _without_video_recorders(wrappers: list[Any]) -> list[Any]:
    """Drops RecordVideo, which fails if `env.eval_kwargs` has taken the render mode away."""
    return [
        wrapper
        for wrapper in wrappers
        if "RecordVideo" not in {cls.__name__ for cls in getattr(wrapper.func, "__mro__", ())}
    ]


def _find_spec(env_id: str) -> EnvSpec:
    """Resolves `env.id`: an object given from Python, a registered id, or the path of a class or function."""
    if given := find_env(env_id):
        return EnvSpec(env_id.replace("@", "-"), entry_point=given)
    module, _, name = env_id.rpartition(":")
    if is_atari(name):
        require_extra("atari", ["ale_py"], f"env.id={env_id}")
        import_module("ale_py", "env.id")
    imported = import_module(module, "env.id") if module else None
    if name in gym.registry:
        spec = gym.registry[name]
        for extra, simulator in {"mujoco": "mujoco", "box2d": "Box2D"}.items():
            if str(spec.entry_point).startswith(f"gymnasium.envs.{extra}"):
                require_extra(extra, [simulator], f"env.id={env_id}")
        if getattr(spec.entry_point, "__module__", None) == "gymnasium.envs":  # a stub that only raises
            newest = max(key for key, other in gym.registry.items() if other.name == spec.name)
            raise UsageError(f"env.id: Gymnasium no longer ships {name}. Use {newest}.")
        note_env_package(
            getattr(creator_of(spec if spec.entry_point else _as_vector(spec)), "__module__", "")
        )
        return spec
    if hasattr(imported, name) or (not module and "." in name and name.replace(".", "_").isidentifier()):
        creator = locate(env_id, "env.id")
        if not callable(creator):
            raise UsageError(f"env.id: {env_id} is not an env class, or a function that returns an env.")
        return EnvSpec(name, entry_point=creator)
    old_registry = getattr(sys.modules.get("gym.envs"), "registry", {})
    if name in getattr(old_registry, "env_specs", old_registry):
        raise UsageError(
            f"env.id: {name} is registered with the old gym. It needs gymnasium.register.\n{PORTING}"
        )
    raise UsageError(
        f"env.id: there is no env {name}.{did_you_mean(name, gym.registry)}\n"
        "Your own env is written module:Id-v0 if that module registers it, or module.Class."
    )


def is_recording_disabled() -> bool:
    return NO_RECORDING_VARIABLE in os.environ


def without_recording(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes an env or a wrapper whose Monitors and video recorders write no files.

    Otherwise an evaluation env would overwrite what training has recorded. A recorder may be anywhere: in
    `env.wrappers`, in a factory, or inside a user's wrapper.
    """
    with _discarding_monitor_files():
        env = create(*args, **kwargs)
    _stop_video_recorders(env)
    return env


@contextmanager
def _discarding_monitor_files() -> Iterator[None]:
    """Redirects monitor files to the null device. A Monitor empties its file in its constructor."""
    real_open = builtins.open

    def open_elsewhere(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_monitor_file = str(file).endswith(_MONITOR_SUFFIX) and "r" not in mode
        return real_open(os.devnull if is_monitor_file else file, mode, *args, **kwargs)

    builtins.open = open_elsewhere
    try:
        yield
    finally:
        builtins.open = real_open


def _stop_video_recorders(env: Any) -> None:
    """Disables the triggers of Gymnasium's and SB3's video recorders in `env` and in all that it wraps."""
    attributes = getattr(env, "__dict__", {})
    if "video_folder" in attributes:
        attributes.update({name: _never for name in _VIDEO_TRIGGERS if name in attributes})
    envs = attributes.get("envs")
    for inner in (attributes.get("env"), attributes.get("venv"), *(envs if isinstance(envs, list) else ())):
        if hasattr(inner, "step") and inner is not env:
            _stop_video_recorders(inner)


def _never(count: int) -> bool:
    return False
