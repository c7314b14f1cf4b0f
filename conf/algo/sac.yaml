defaults: [base/continuous, base/sde, _self_]

_target_: stable_baselines3.SAC
name: sac
learning_rate: 3e-4
tau: 0.005
target_update_interval: 1  # updates
ent_coef: auto
target_entropy: auto
use_sde_at_warmup: false
