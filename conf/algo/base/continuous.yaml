# @package algo
defaults: [off_policy, _self_]

action_noise:
  type: null  # normal | ornstein_uhlenbeck
  sigma: null
policy_kwargs:
  n_critics: null
