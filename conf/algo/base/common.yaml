# @package algo
policy: ${tuned:policy,auto}  # chosen from the observation space, or an SB3 alias, or an import path
stats_window_size: ${tuned:stats_window_size,null}
policy_kwargs:
  net_arch: ${tuned:policy_kwargs.net_arch,null}
  activation_fn: ${tuned:policy_kwargs.activation_fn,null}  # relu, tanh, elu, ... or an import path
  optimizer_class: ${tuned:policy_kwargs.optimizer_class,null}  # adam, adamw, rmsprop, ... or an import path
  optimizer_kwargs: ${tuned:policy_kwargs.optimizer_kwargs,null}
