# @package algo
defaults: [off_policy, _self_]

action_noise:
  type: ${tuned:action_noise.type,null}  # normal | ornstein_uhlenbeck
  sigma: ${tuned:action_noise.sigma,null}
policy_kwargs:
  n_critics: ${tuned:policy_kwargs.n_critics,null}
