# The project's primary config, for --config-name project.
defaults:
  - config
  - _self_
  - override algo: ppo
  - override env: thermostat

width: 32  # a key of our own, which the next setting reads

algo:
  policy_kwargs:
    net_arch: ["${width}", "${width}"]

env:
  metrics: {cost: sum}  # the steps of an episode on which the room is more than a degree off

callbacks:
  best_model: {metric: cost, mode: min}
