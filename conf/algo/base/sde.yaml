# @package algo
use_sde: ${tuned:use_sde,false}
sde_sample_freq: ${tuned:sde_sample_freq,-1}
policy_kwargs:
  log_std_init: ${tuned:policy_kwargs.log_std_init,null}
  use_expln: ${tuned:policy_kwargs.use_expln,null}
