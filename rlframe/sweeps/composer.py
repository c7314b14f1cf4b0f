"""Composing the jobs of a sweep.

Hydra reads and merges every file anew for each job, and OmegaConf parses each interpolation anew.
Here both happen once, which is what lets a finished sweep answer in seconds.
"""

import copy
from collections.abc import Sequence
from functools import cache
from unittest.mock import patch

import omegaconf.base
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from rlframe.config.compose import checked_job, composing
from rlframe.config.job import Job
from rlframe.config.overrides import key_of
from rlframe.config.schema import Settings
from rlframe.sweeps.overrides import parse

_TOP_LEVEL_VALUES = Settings.model_fields.keys() - {"algo", "env", "buffer", "callbacks"}
_parse_interpolation = cache(omegaconf.base.parse)


class Composer:
    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        """`master` is a config of this command, with its `hydra` node."""
        self.loader, self.master = loader, master
        self._by_groups: dict[tuple[str, ...], tuple[DictConfig, DictConfig]] = {}

    def job(self, overrides: Sequence[str]) -> Job:
        with composing(overrides), patch.object(omegaconf.base, "parse", _parse_interpolation):
            return checked_job(*self.configs(overrides))

    def configs(self, overrides: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        """The job's config, and the `hydra` node that goes with it until the next call."""
        groups = tuple(override for override in overrides if not _sets_a_value(override))
        if groups not in self._by_groups:
            self._by_groups[groups] = self._compose(groups)
        config, hydra_config = self._by_groups[groups]
        config = copy.deepcopy(config)
        values = [_parsed(override) for override in overrides if _sets_a_value(override)]
        ConfigLoaderImpl._apply_overrides_to_config(values, config)
        hydra_config.overrides.task = list(overrides)
        return config, hydra_config

    def _compose(self, groups: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        config = self.loader.load_sweep_config(self.master, list(groups))
        hydra_config = config.hydra
        OmegaConf.set_readonly(hydra_config, False)
        with read_write(config), open_dict(config):
            del config["hydra"]
        return config, hydra_config


def _sets_a_value(override: str) -> bool:
    key = key_of(override)
    return key in _TOP_LEVEL_VALUES or ("." in key and "/" not in key and "@" not in key)


@cache
def _parsed(override: str) -> Override:
    return parse([override])[0]
