defaults: [base/continuous, base/sde, _self_]

_target_: sb3_contrib.CrossQ
name: crossq
learning_rate: 1e-3
policy_delay: 3
ent_coef: auto
target_entropy: auto
use_sde_at_warmup: false
