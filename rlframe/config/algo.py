"""The schema of the `algo` section: the class, the keys that count transitions, and SB3's own arguments."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from rlframe.config.roles import Role
from rlframe.config.values import (
    Auto,
    Count,
    CountOrZero,
    Integer,
    Kwargs,
    NonNegative,
    Positive,
    Real,
    Section,
    Share,
    Target,
    Text,
    expecting,
)

PER_TRANSITION_KEYS = ("replay_ratio", "train_every", "rollout_size", "min_horizon")
"""The keys that a run reads itself, and turns into SB3's arguments."""


class Linear(Section):
    """A schedule that moves from `start` to `end` over the first `end_fraction` of training."""

    schedule: Literal["linear"] = "linear"
    start: NonNegative
    end: NonNegative = 0.0
    end_fraction: Annotated[Share, Field(gt=0)] = 1.0


def _expand_schedule(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("lin_"):  # RL Zoo's spelling
        return {"start": value.removeprefix("lin_")}
    return value


Schedule = Annotated[
    NonNegative | Linear | Annotated[Target, BeforeValidator(lambda v: v if isinstance(v, dict) else None)],
    BeforeValidator(_expand_schedule),
    expecting("a number from 0 up, lin_3e-4, or {schedule: linear, start: 3e-4, end: 0}"),
]
Widths = list[Annotated[Count, Field(le=65_536)]]


class ActionNoise(Section):
    type: Literal["normal", "ornstein_uhlenbeck"] = "normal"
    sigma: NonNegative = 0.1


class PolicyKwargs(Section):
    model_config = ConfigDict(extra="allow")

    net_arch: Annotated[
        Widths | dict[Literal["pi", "qf", "vf"], Widths] | None,
        expecting("layer widths such as [64,64], or {pi: [64], qf: [256]} (vf for on-policy algorithms)"),
    ] = None
    activation_fn: Text | None = None
    optimizer_class: Text | None = None
    layer_norm: bool | None = None
    dropout_rate: Annotated[Share, Field(lt=1)] | None = None
    actor_keys: Annotated[
        Annotated[list[Text], Field(min_length=1), AfterValidator(lambda keys: sorted(set(keys)))] | None,
        expecting("one or more keys of a Dict observation, such as [joints,goal]"),
    ] = None


class AlgoSettings(Section):
    """The arguments of every built-in algorithm. A null leaves the class's own default.

    Arguments that are not declared here are passed to the class without validation.
    """

    model_config = ConfigDict(extra="allow")

    target: Text = Field(alias="_target_")
    name: Text
    on_policy: Annotated[bool, Role.OUTSIDE_IDENTITY | Role.USED_AT_LAUNCH] = False
    prioritized_by_default: Annotated[bool | None, Role.OUTSIDE_IDENTITY | Role.USED_AT_LAUNCH] = None
    """What `buffer.prioritized=null` stands for."""
    action_masks: bool | None = None
    policy: Text = "auto"

    replay_ratio: Annotated[Positive, Field(le=10_000)] | None = None
    train_every: Count | None = None
    rollout_size: Count | None = None
    min_horizon: Count | None = None

    gradient_steps: Annotated[Integer, Field(ge=-1)] | None = None
    train_freq: Annotated[
        Count | tuple[Count, Literal["step", "episode"]] | None,
        expecting("a number of vector steps, or [1,episode]"),
    ] = None
    n_steps: Count | None = None

    learning_rate: Schedule | None = None
    clip_range: Schedule | None = None
    clip_range_vf: Schedule | None = None
    delta_std: Schedule | None = None
    action_noise: ActionNoise | None = None
    policy_kwargs: Annotated[PolicyKwargs, Role.ANY_KEY] = Field(default_factory=PolicyKwargs)
    rollout_buffer_class: Text | None = None
    rollout_buffer_kwargs: Annotated[Kwargs | None, Role.ANY_KEY] = None
    replay_buffer_kwargs: Annotated[Kwargs | None, Role.ANY_KEY] = None

    batch_size: Annotated[Count, Field(le=10**7)] | None = None
    learning_starts: CountOrZero | None = None
    n_epochs: Count | None = None
    target_update_interval: Count | None = None
    policy_delay: Count | None = None
    max_noise_steps: Annotated[Count, Field(le=10**6)] | None = None
    final_learning_rate: NonNegative | None = None
    stats_window_size: Annotated[Count | None, Role.OUTSIDE_IDENTITY | Role.CHANGES_LOGS] = None
    sde_sample_freq: Integer | None = None
    top_quantiles_to_drop_per_net: CountOrZero | None = None
    cg_max_steps: Count | None = None
    line_search_max_iter: Count | None = None
    n_critic_updates: Count | None = None
    sub_sampling_factor: Count | None = None
    n_delta: Count | None = None
    n_top: Count | None = None
    n_eval_episodes: Count | None = None

    gamma: Share | None = None
    gae_lambda: Share | None = None
    tau: Share | None = None
    exploration_fraction: Annotated[Share, Field(gt=0)] | None = None
    exploration_initial_eps: Share | None = None
    exploration_final_eps: Share | None = None
    line_search_shrinking_factor: Share | None = None
    vf_coef: NonNegative | None = None
    max_grad_norm: Positive | None = None
    target_kl: Positive | None = None
    target_policy_noise: NonNegative | None = None
    target_noise_clip: NonNegative | None = None
    cg_damping: NonNegative | None = None
    rms_prop_eps: Positive | None = None
    alive_bonus_offset: Real | None = None
    target_entropy: Annotated[Real | Auto | None, expecting("a number, or auto")] = None
    ent_coef: Annotated[
        Real | Annotated[str, Field(pattern=r"^auto(_[\d.e-]+)?$")] | None,
        expecting("a number, auto, or auto_0.1 to start from 0.1"),
    ] = None

    use_sde: bool | None = None
    use_sde_at_warmup: bool | None = None
    use_rms_prop: bool | None = None
    normalize_advantage: bool | None = None
    optimize_memory_usage: bool | None = None
    zero_policy: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_name(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("name") is None and "_target_" in values:
            return values | {"name": str(values["_target_"]).rsplit(".", 1)[-1].lower()}
        return values

    @field_validator("action_noise", mode="before")
    @classmethod
    def _drop_unset_noise(cls, noise: Any) -> Any:
        """There is no action noise if all its keys are null, or if its type is `none`."""
        if not isinstance(noise, dict):
            return noise
        given = {key: value for key, value in noise.items() if value is not None}
        return None if given.get("type") == "none" else given or None

    @field_validator("policy_kwargs", mode="before")
    @classmethod
    def _null_is_empty(cls, kwargs: Any) -> Any:
        return {} if kwargs is None else kwargs

    def class_arguments(self) -> dict[str, Any]:
        """The arguments for the algorithm's constructor. Schedules and import paths are not yet built."""
        not_arguments = {"target", "name", "on_policy", "policy", "prioritized_by_default", "action_masks"}
        arguments = self.model_dump(exclude=not_arguments | set(PER_TRANSITION_KEYS), exclude_none=True)
        own_target = (self.model_extra or {}).get("target")  # a key of the class's, as opposed to `_target_`
        return arguments if own_target is None else arguments | {"target": own_target}
