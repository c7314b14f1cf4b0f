"""A Hydra application of our own, which composes rlframe's groups and then uses the policy."""

import hydra
import numpy as np
from omegaconf import DictConfig

import rlframe


@hydra.main("pkg://rlframe.conf", "project", version_base="1.3")
def main(config: DictConfig) -> None:
    agent = rlframe.load(rlframe.train(config))
    for degrees in (15, 25):
        action, _ = agent.predict(np.array([(degrees - 20) / 10], np.float32))
        print(f"At {degrees} degrees the heater is at {(action[0] + 1) / 2:.0%}.")


if __name__ == "__main__":
    main()
