# Every combination of the values. The default for -m.
_target_: hydra_plugins.rlframe_plugins.GridSweeper
_recursive_: false

params: null  # key: values, as on the command line
wait: true  # false submits to SLURM and returns
preflight: true  # build each job in miniature before any starts
