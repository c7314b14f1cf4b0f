defaults: [base/on_policy, base/sde, _self_]

_target_: stable_baselines3.A2C
name: a2c
rollout_size: ${tuned:rollout_size,5}
min_horizon: ${tuned:min_horizon,5}
learning_rate: ${tuned:learning_rate,7e-4}
gae_lambda: ${tuned:gae_lambda,1.0}
normalize_advantage: ${tuned:normalize_advantage,false}
ent_coef: ${tuned:ent_coef,0.0}
vf_coef: ${tuned:vf_coef,0.5}
max_grad_norm: ${tuned:max_grad_norm,0.5}
use_rms_prop: ${tuned:use_rms_prop,true}
rms_prop_eps: ${tuned:rms_prop_eps,1e-5}
rollout_buffer_class: ${tuned:rollout_buffer_class,null}
rollout_buffer_kwargs: ${tuned:rollout_buffer_kwargs,null}
