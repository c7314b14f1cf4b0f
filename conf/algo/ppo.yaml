defaults: [base/clipped, base/sde, _self_]

_target_: stable_baselines3.PPO
name: ppo
rollout_buffer_class: null
rollout_buffer_kwargs: null
