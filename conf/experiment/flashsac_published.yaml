# @package _global_
# FlashSAC as its authors ran it on MuJoCo: python -m rlframe experiment=flashsac_published env=half_cheetah
defaults:
  - override /algo: flashsac

total_timesteps: 1_000_000
algo:
  learning_rate: 3e-4
  final_learning_rate: 1.5e-4
  learning_starts: 10_000
  batch_size: 512
  policy_kwargs:
    net_arch: {pi: [128, 128], qf: [256, 256]}
