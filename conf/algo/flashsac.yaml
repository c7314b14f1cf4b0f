# The size for CPUs. experiment=flashsac_published has the authors' settings.
defaults: [base/continuous, _self_]

_target_: rlframe.algos.FlashSAC
name: flashsac
learning_rate: 3e-4
final_learning_rate: null  # if set, the rate falls toward it along a cosine
learning_starts: 5_000
tau: 0.01
policy_delay: 2
ent_coef: auto  # starts at 0.01
target_entropy: auto  # that of a Gaussian with a standard deviation of 0.15
max_noise_steps: 16  # the most steps for which an env's exploration noise is held
policy_kwargs:
  n_atoms: null
