# @package algo
policy: auto  # chosen from the observation space, or an SB3 alias, or an import path
stats_window_size: null
policy_kwargs:
  net_arch: null
  activation_fn: null  # relu, tanh, elu, ... or an import path
  optimizer_class: null  # adam, adamw, rmsprop, ... or an import path
  optimizer_kwargs: null
