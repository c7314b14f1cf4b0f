# @package _global_
# An example overlay: python -m rlframe experiment=many_envs
defaults:
  - override /algo: sac
  - override /env: pendulum
  - override /buffer: fraction

env:
  n: 64
  normalize: true
algo:
  learning_rate: {schedule: linear, start: 3e-3, end: 1e-3}
