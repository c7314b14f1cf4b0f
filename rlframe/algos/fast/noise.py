"""Random numbers from torch's generator, drawn just as SB3 draws them."""

import math

import numpy as np
import torch as th

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Noise:
    def __init__(self, *shape: int) -> None:
        self.values = np.zeros(shape, np.float32)
        self._tensor = th.from_numpy(self.values)

    def normal(self) -> np.ndarray:
        self._tensor.normal_()
        return self.values

    def exponential(self) -> np.ndarray:
        self._tensor.exponential_()
        return self.values
