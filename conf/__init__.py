"""The built-in configs. Hydra imports this package to read them, which registers their resolvers."""

from rlframe.config.presets import register_resolvers

register_resolvers()
