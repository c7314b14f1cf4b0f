# @package _global_
# DroQ (Hiraoka et al., 2022): python -m rlframe experiment=droq env=half_cheetah
defaults:
  - override /algo: sac

preset: none  # SAC's presets are tuned for one update a step or fewer
algo:
  replay_ratio: 20
  policy_delay: 20
  learning_starts: 5_000
  policy_kwargs:
    layer_norm: true
    dropout_rate: 0.01
