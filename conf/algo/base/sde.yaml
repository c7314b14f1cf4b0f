# @package algo
use_sde: false
sde_sample_freq: -1
policy_kwargs:
  log_std_init: null
  use_expln: null
