"""The built-in configs. Hydra imports this package to read them, which prepares it for their presets."""

from rlframe.config.hydra_internals import extend_hydra

extend_hydra()
