# A SLURM job array, through submitit. The other keys of hydra-submitit-launcher all apply:
# partition, account, qos, gpus_per_node, gres, mem_gb, array_parallelism, setup, ...
defaults: [base/slurm@_here_, _self_]

_target_: hydra_plugins.rlframe_plugins.SlurmLauncher

timeout_min: 60  # of one attempt; the run is then requeued
signal_delay_s: 120  # before the limit: the time to finish a rollout and an update, and save
max_num_timeout: 1000
runs_per_job: 1  # more make short runs share a job, one after another
stderr_to_stdout: true
additional_parameters:
  requeue: true  # for sites with JobRequeue=0
