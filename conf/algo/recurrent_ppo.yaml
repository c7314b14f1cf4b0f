defaults: [base/clipped, base/sde, _self_]

_target_: sb3_contrib.RecurrentPPO
name: recurrent_ppo
rollout_size: ${tuned:rollout_size,128}
batch_size: ${tuned:batch_size,128}
policy_kwargs:
  lstm_hidden_size: ${tuned:policy_kwargs.lstm_hidden_size,null}
  enable_critic_lstm: ${tuned:policy_kwargs.enable_critic_lstm,null}
