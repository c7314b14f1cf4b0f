"""What TensorBoard's HParams tab shows of a run, and the columns that it opens on.

TensorBoard takes its columns from one run's summary. It opens on five settings that the summary marks as
differing, and on the first five metrics.
"""

from collections.abc import Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from rlframe.config.algo import AlgoSettings
from rlframe.config.nested import is_under
from rlframe.config.overrides import key_of
from rlframe.config.roles import Role
from rlframe.config.schema import Settings, keys_with
from rlframe.runs.identity import learning_settings

_OPENING_COLUMNS = 5
_SWEPT = "swept"  # all of a run's swept values as text, whichever run's summary gives the columns
# A column of numbers with text in another run would make the whole table fail.
_MAY_BE_TEXT = (
    "algo.ent_coef",
    "algo.target_entropy",
    "algo.train_freq",
    "callbacks",
    *keys_with(Role.ANY_KEY),
)
_LOSSES = ("loss", "actor_loss", "critic_loss", "value_loss", "entropy_loss", "explained_variance")


def summaries(settings: Settings, swept: Sequence[str], trial_id: str) -> list[Summary]:
    """`swept` are the overrides that tell the run from the others of its sweep, or all of a lone run's."""
    values = {
        key: value if isinstance(value, bool | int | float | str) else str(value)
        for key, value in learning_settings(settings).items()
    }
    swept = [each for each in swept if key_of(each) == "experiment" or _columns_of(each, values)]
    values[_SWEPT] = " ".join(swept)
    return [hparams_pb(values, trial_id=trial_id), _experiment(settings, values, swept)]


def _columns_of(override: str, values: dict[str, Any]) -> list[str]:
    key = {"algo": "algo.name", "env": "env.id", "buffer": "buffer.policy"}.get(
        key_of(override), key_of(override)
    )
    return [column for column in values if is_under(column, key)]


def _experiment(settings: Settings, values: dict[str, Any], swept: Sequence[str]) -> Summary:
    own = [column for override in swept for column in _columns_of(override, values)]
    wanted = list(dict.fromkeys(["env.id", "algo.name", *sorted(own, key=lambda key: key == "seed")]))
    if len(wanted) > _OPENING_COLUMNS:
        wanted.insert(2, _SWEPT)
    opening = list(dict.fromkeys([*wanted, "seed", _SWEPT, "total_timesteps"]))[:_OPENING_COLUMNS]
    of_other_algorithms = (f"algo.{name}" for name in AlgoSettings.model_fields if name != "target")
    columns = [
        api_pb2.HParamInfo(name=key, type=_type_of(key, values.get(key)), differs=key in opening)
        for key in dict.fromkeys([*values, *of_other_algorithms, "name", "extend"])
    ]
    metrics = [api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag)) for tag in _metrics(settings)]
    data = plugin_data_pb2.HParamsPluginData(
        experiment=api_pb2.Experiment(hparam_infos=columns, metric_infos=metrics)
    )
    tagged = Summary.Value(
        tag=metadata.EXPERIMENT_TAG,
        metadata=metadata.create_summary_metadata(data),
        tensor=metadata.NULL_TENSOR,
    )
    return Summary(value=[tagged])


def _type_of(key: str, value: Any) -> Any:
    is_number = type(value) in (int, float) and not is_under(key, *_MAY_BE_TEXT)
    is_known = not key.startswith("algo.") or key.split(".")[1] in AlgoSettings.model_fields
    return api_pb2.DATA_TYPE_FLOAT64 if is_number and is_known else api_pb2.DATA_TYPE_STRING


def _metrics(settings: Settings) -> list[str]:
    own = list(settings.env.metrics)
    evaluation = [f"eval/{name}" for name in ("mean_reward", *own, "success_rate", "mean_ep_length")]
    training = [f"rollout/{name}" for name in ("ep_rew_mean", *own)]
    first, then = (evaluation, training) if settings.callbacks.eval else (training, evaluation)
    others = [
        "time/fps",
        "rollout/success_rate",
        "rollout/ep_len_mean",
        *(f"train/{name}" for name in _LOSSES),
    ]
    return [*first, *then, *others]
