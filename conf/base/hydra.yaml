# @package _global_
defaults:
  - override /hydra/help: rlframe
  - override /hydra/sweeper: grid
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  job:
    name: rlframe
    chdir: false
  # rlframe makes the run folder itself, once the settings are known to be valid.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: auto  # for the launcher's own files: <output_dir>/.sweeps
