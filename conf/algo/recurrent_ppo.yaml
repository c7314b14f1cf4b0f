defaults: [base/clipped, base/sde, _self_]

_target_: sb3_contrib.RecurrentPPO
name: recurrent_ppo
rollout_size: 128
batch_size: 128
policy_kwargs:
  lstm_hidden_size: null
  enable_critic_lstm: null
