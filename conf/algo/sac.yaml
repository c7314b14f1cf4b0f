defaults: [base/continuous, base/sde, _self_]

_target_: stable_baselines3.SAC
name: sac
learning_rate: ${tuned:learning_rate,3e-4}
tau: ${tuned:tau,0.005}
target_update_interval: ${tuned:target_update_interval,1}  # updates
ent_coef: ${tuned:ent_coef,auto}
target_entropy: ${tuned:target_entropy,auto}
use_sde_at_warmup: ${tuned:use_sde_at_warmup,false}
