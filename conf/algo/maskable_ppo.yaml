defaults: [base/clipped, _self_]

_target_: sb3_contrib.MaskablePPO
name: maskable_ppo
rollout_buffer_class: null
rollout_buffer_kwargs: null
