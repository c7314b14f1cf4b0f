# @package _global_
# Hydra's own settings under `python -m rlframe` and `rlframe.train`. Your own @hydra.main script keeps Hydra's.
defaults:
  - override /hydra/help: rlframe
  - override /hydra/sweeper: grid
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  job:
    name: rlframe
  run:
    dir: ${run_folder:}
  sweep:
    dir: ${sweep_folder:${now:%Y-%m-%d_%H-%M-%S}}  # for the launcher's own files, in <output_dir>/.sweeps
    subdir: ${run_folder:}
