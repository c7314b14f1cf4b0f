# A SLURM job array, through hydra-submitit-launcher, whose other keys all apply:
# partition, account, qos, gpus_per_node, gres, mem_gb, array_parallelism, setup, ...
defaults: [submitit_slurm, _self_]

timeout_min: 60  # of one attempt; the run is then requeued
signal_delay_s: 120  # before the limit: the time to reach a boundary and save
max_num_timeout: 1000
stderr_to_stdout: true
additional_parameters:
  requeue: true  # for sites with JobRequeue=0
