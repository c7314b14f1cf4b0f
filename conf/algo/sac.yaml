defaults: [base/continuous, base/sde, _self_]

_target_: stable_baselines3.SAC
name: sac
learning_rate: 3e-4
tau: 0.005
target_update_interval: 1  # updates
policy_delay: null  # updates of the critics for each one of the actor; null is 1
ent_coef: auto
target_entropy: auto
use_sde_at_warmup: false
