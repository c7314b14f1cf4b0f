"""`init_from`: another model's weights, taken over under this model's hyperparameters."""

import inspect
import logging
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.vec_env import VecNormalize

from rlframe.buffers.vec_normalize import adopt_statistics, read_statistics
from rlframe.config.schema import Settings
from rlframe.config.sources import Source, statistics_of, verify
from rlframe.envs.vec_wrappers import parts_of
from rlframe.errors import UsageError, about
from rlframe.policy.model_zip import read_description, read_spaces

log = logging.getLogger(__name__)

_SAME_NETWORK = "Give the algo, algo.policy_kwargs and algo.use_sde that it was trained with."
_FROM_SETTINGS = ("ent_coef_tensor",)  # saved as a variable, and yet a hyperparameter


class InitialWeights:
    def __init__(self, source: Source, settings: Settings, model: BaseAlgorithm) -> None:
        self._settings, self._model = settings, model
        self._path = verify(
            source, "normalised weights" if settings.env.normalize else "weights", "init_from"
        )
        self._statistics: VecNormalize | None = None
        with about(f"init_from: {self._path}"):
            self._weights = SavedWeights(self._path, model)
            normalizer = model.get_vec_normalize_env()
            if (file := statistics_of(self._path)) and normalizer is not None:
                self._statistics = read_statistics(file, normalizer, settings.env.frame_stack)

    def apply(self) -> None:
        names_a_start = str(self._settings.algo.ent_coef).startswith("auto_")
        self._weights.load_networks(with_variables=not names_a_start)
        normalizer = self._model.get_vec_normalize_env()
        what = "weights" if self._statistics is None else "weights and normalisation statistics"
        log.info(f"Starting from the {what} of {self._path}.")
        if normalizer is not None and self._statistics is not None:
            adopt_statistics(normalizer, self._statistics)
            if normalizer.norm_obs and (clip := self._statistics.clip_obs) != normalizer.clip_obs:
                log.warning(f"init_from had its observations clipped at {clip:g}. Set env.clip_obs={clip:g}.")
        elif normalizer is not None:
            log.warning(
                "init_from has no vecnormalize.pkl beside it, so the statistics start from nothing. "
                "Put the file there, or if it was trained on raw observations, set env.normalize=false."
            )
        elif file := statistics_of(self._path):
            log.warning(
                f"init_from has statistics in {file}, which this run does not use. "
                "If it was trained on normalised observations, set env.normalize=true."
            )


class SavedWeights:
    """Refuses a model whose weights would not mean the same in `model`."""

    def __init__(self, zip_file: Path, model: BaseAlgorithm) -> None:
        self._model = model
        self._parameters: dict[str, Any]
        description = read_description(zip_file)
        try:
            _, self._parameters, variables = load_from_zip_file(zip_file, load_data=False, device="cpu")
        except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError):
            self._parameters = {}
        if "policy" not in self._parameters:
            raise UsageError(
                "it has no readable policy.pth. It must be a whole .zip from an SB3 model's save()."
            )
        self._variables = variables or {}
        # With the spaces of an old gym or NumPy, the layers' shapes must do.
        with suppress(ImportError, AttributeError, KeyError, TypeError, ValueError):
            _check_spaces(read_spaces(zip_file), model)
        _rename_old_layers(self._parameters["policy"], model.policy.state_dict())
        _check_layers(self._parameters["policy"], model.policy.state_dict(), description)
        _check_activation(description.get("policy_kwargs", {}), model)

    def load_networks(self, *, with_variables: bool = True) -> None:
        """The variables are what is learned outside a network, such as SAC's entropy coefficient."""
        model = self._model
        for name, saved in self._parameters.items():
            if isinstance(part := _part(model, name), torch.nn.Module):
                part.load_state_dict(saved)
        for name, value in self._variables.items() if with_variables else ():
            if value is not None and name not in _FROM_SETTINGS and (own := _part(model, name)) is not None:
                with torch.no_grad():
                    own.copy_(value)
        if isinstance(model, ARS):  # which keeps a flat copy
            vars(model)["weights"] = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()

    def load_optimizers(self) -> list[str]:
        """Their moments and not their settings. Returns the names of those that have to start afresh."""
        afresh = []
        for name, saved in self._parameters.items():
            if isinstance(optimizer := _part(self._model, name), torch.optim.Optimizer):
                groups = optimizer.state_dict()["param_groups"]
                if list(map(_kind_of_state, groups)) == list(map(_kind_of_state, saved["param_groups"])):
                    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
                else:
                    afresh.append(name)
        return afresh


def _part(model: BaseAlgorithm, name: str) -> Any:
    with suppress(AttributeError):
        return recursive_getattr(model, name)
    return None


def _kind_of_state(group: Any) -> tuple[Any, ...]:
    """Each of these options adds a moment."""
    return sorted(group), *(bool(group.get(option)) for option in ("amsgrad", "centered", "momentum"))


def _check_spaces(saved: tuple[spaces.Space, spaces.Space], model: BaseAlgorithm) -> None:
    own = (model.observation_space, model.action_space)
    for kind, theirs, ours in zip(("observations", "actions"), saved, own, strict=True):
        if _outline(theirs) != _outline(ours):
            raise UsageError(
                f"its {kind} are {theirs}, and this run's are {ours}. "
                "Give the env, env.wrappers and env.frame_stack that it was trained with."
            )


def _outline(space: spaces.Space) -> dict[str | None, Any]:
    return {
        key: (type(part).__name__, part.shape, str(getattr(part, "n", getattr(part, "nvec", None))))
        for key, part in parts_of(space).items()
    }


def _rename_old_layers(saved: Any, own: Any) -> None:
    """SB3 1.7 gave a shared extractor two more names, and put ARS's linear layer in a Sequential."""
    is_linear = "action_net.weight" in saved and "action_net.0.weight" in own
    for name in own.keys() - saved.keys():
        if is_linear and (old := name.replace("action_net.0.", "action_net.")) in saved:
            saved[name] = saved.pop(old)
        elif name.startswith(("pi_features_extractor.", "vf_features_extractor.")) and name[3:] in saved:
            saved[name] = saved[name[3:]]


def _check_layers(saved: Any, own: Any, description: dict[str, Any]) -> None:
    for name in {**own, **saved}:
        theirs, ours = (
            f"shape {tuple(each[name].shape)}" if name in each else "none" for each in (saved, own)
        )
        if theirs != ours:
            policy = description.get("policy_class", {}).get("__module__", "an unknown module")
            given = {k: v for k, v in description.get("policy_kwargs", {}).items() if not k.startswith(":")}
            raise UsageError(
                f"its network is not this run's: for {name} it has {theirs}, and this run {ours}. "
                f"{_SAME_NETWORK}\nIts policy is from {policy}, with policy_kwargs {given}."
            )


def _check_activation(saved_kwargs: dict[str, Any], model: BaseAlgorithm) -> None:
    """Another activation leaves every shape as it was, and every output wrong."""
    argument = inspect.signature(type(model.policy)).parameters.get("activation_fn")
    if argument is None:
        return
    theirs, ours = (
        str(kwargs.get("activation_fn", argument.default)).rpartition(".")[2].rstrip("'>")
        for kwargs in (saved_kwargs, model.policy_kwargs)
    )
    if theirs != ours:
        raise UsageError(
            f"it uses {theirs}, and this run {ours}. Set algo.policy_kwargs.activation_fn={theirs}."
        )
