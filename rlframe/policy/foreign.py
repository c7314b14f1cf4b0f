"""A model that stock SB3 or RL Zoo saved, to be scored like a run's own."""

import logging
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlframe.algos.build import algorithm_class, ignoring_schedule_warnings
from rlframe.buffers.vec_normalize import adopt_statistics, read_statistics, unpickle_statistics
from rlframe.config.schema import Settings
from rlframe.config.sources import statistics_of
from rlframe.envs.vec_wrappers import BEFORE_STACKING, parts_of, wrap_frozen
from rlframe.errors import UsageError, about
from rlframe.policy.files import FOR_PREDICTION
from rlframe.policy.model_zip import read_description, read_spaces

log = logging.getLogger(__name__)

# Pickled functions, which only the Python that wrote them can load, and only training calls.
_OF_TRAINING: dict[str, Any] = dict.fromkeys(
    ("lr_schedule", "clip_range", "exploration_schedule", "delta_std_schedule"), lambda progress: 0.0
)
_OF_TRAINING |= {"learning_rate": 0.0, "clip_range_vf": None, "action_noise": None}
_OF_TRAINING |= dict.fromkeys(("_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer"))


class ForeignPolicy:
    def __init__(self, zip_file: Path, statistics_file: Path | None) -> None:
        """Without a `statistics_file`, it takes the one beside the model, unless that must be another's."""
        self.zip_file = zip_file
        with about(zip_file):
            self._description = read_description(zip_file)
        self.step: int = self._description.get("num_timesteps", 0)
        is_known_to_be_raw = self.was_normalized is False and self._description.get("_last_obs")
        self.statistics_file = statistics_file or (None if is_known_to_be_raw else statistics_of(zip_file))

    @property
    def was_normalized(self) -> bool | None:
        """None for an off-policy model, which keeps this attribute in any case."""
        return (
            bool(self._description.get("_last_original_obs")) if "gae_lambda" in self._description else None
        )

    @property
    def algo(self) -> str:
        """The file does not name it. Each algorithm saves an attribute that the later ones here lack."""
        saved, policy = self._description, str(self._description.get("policy_class"))
        signs = {
            "ars": "n_delta" in saved,
            "trpo": "cg_max_steps" in saved,
            "recurrent_ppo": "sb3_contrib.common.recurrent" in policy or "Recurrent" in policy,
            "maskable_ppo": "Maskable" in policy or "maskable" in policy,
            "ppo": "n_epochs" in saved,
            "a2c": "gae_lambda" in saved,
            "qrdqn": "n_quantiles" in saved,
            "dqn": "exploration_fraction" in saved,
            "tqc": "top_quantiles_to_drop_per_net" in saved,
            "crossq": {"target_entropy", "policy_delay"} <= saved.keys(),
            "sac": "target_entropy" in saved,
            "td3": "policy_delay" in saved,
        }
        if not any(signs.values()):
            raise UsageError(f"{self.zip_file} does not show which algorithm saved it. Add algo=NAME.")
        return next(name for name, applies in signs.items() if applies)

    def load(
        self, settings: Settings, device: str, pool: VecEnv
    ) -> tuple[BaseAlgorithm, VecNormalize | None]:
        with about(self.zip_file):
            statistics = self._statistics(settings, pool)
            env = wrap_frozen(pool, settings.env, statistics)
            self._check_spaces(env)
            own = {"observation_space": env.observation_space, "action_space": env.action_space}
            try:
                with ignoring_schedule_warnings():
                    model = algorithm_class(settings).load(
                        self.zip_file, device=device, custom_objects=FOR_PREDICTION | _OF_TRAINING | own
                    )
            except (
                AssertionError,
                AttributeError,
                ImportError,
                KeyError,
                RuntimeError,
                TypeError,
                ValueError,
            ) as error:
                raise UsageError(
                    f"{settings.algo.name} cannot load it for {settings.env.id} ({type(error).__name__}: "
                    f"{str(error)[:300]}). Check algo and env.id, and that its own classes can be imported."
                ) from None
        return model, statistics

    def _statistics(self, settings: Settings, pool: VecEnv) -> VecNormalize | None:
        if self.statistics_file is None:
            if self.was_normalized:
                log.warning(
                    f"{self.zip_file} was trained under VecNormalize, and has no statistics beside it. "
                    "Unless only its rewards were normalised, this score is wrong: add --vecnormalize FILE."
                )
            return None
        saved = unpickle_statistics(self.statistics_file)
        options: dict[str, Any] = {"norm_obs": saved.norm_obs, "clip_obs": saved.clip_obs}
        options["epsilon"] = vars(saved).get("epsilon", 1e-8)
        moments = saved.obs_rms if saved.norm_obs else {}
        env = wrap_frozen(pool, settings.env, None)
        if isinstance(moments, dict):
            options["norm_obs_keys"] = (
                list(moments) if isinstance(env.observation_space, spaces.Dict) else None
            )
        shapes = {
            key: each.mean.shape
            for key, each in (moments if isinstance(moments, dict) else {None: moments}).items()
        }
        single = wrap_frozen(pool, settings.env.model_copy(update={"frame_stack": 1}), None)
        is_first = settings.env.frame_stack > 1 and shapes.items() <= {
            (key, part.shape) for key, part in parts_of(single.observation_space).items()
        }
        normalizer = VecNormalize(single if is_first else env, **options)
        adopt_statistics(normalizer, read_statistics(self.statistics_file, normalizer))
        vars(normalizer)[BEFORE_STACKING] = is_first and bool(shapes)  # as RL Zoo has it
        return normalizer if shapes else None

    def _check_spaces(self, env: VecEnv) -> None:
        try:
            observations, actions = read_spaces(self.zip_file)
        except (ImportError, AttributeError, KeyError, TypeError, ValueError):
            return  # with the spaces of an old gym or NumPy, the layers' shapes must do
        theirs, ours = (
            {key: (part.shape, getattr(part, "n", None)) for key, part in parts_of(space).items()}
            for space in (observations, env.observation_space)
        )
        if theirs != ours or actions != env.action_space:
            raise UsageError(
                f"it reads {observations} and gives {actions}, and the env has {env.observation_space} and "
                f"{env.action_space}. Give the env.id, env.wrappers and env.frame_stack of its training."
            )
