defaults: [base/continuous, base/sde, _self_]

_target_: sb3_contrib.TQC
name: tqc
learning_rate: ${tuned:learning_rate,3e-4}
tau: ${tuned:tau,0.005}
target_update_interval: ${tuned:target_update_interval,1}  # updates
top_quantiles_to_drop_per_net: ${tuned:top_quantiles_to_drop_per_net,2}
ent_coef: ${tuned:ent_coef,auto}
target_entropy: ${tuned:target_entropy,auto}
use_sde_at_warmup: ${tuned:use_sde_at_warmup,false}
policy_kwargs:
  n_quantiles: ${tuned:policy_kwargs.n_quantiles,null}
