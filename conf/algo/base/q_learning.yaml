# @package algo
defaults: [off_policy, _self_]

replay_ratio: 0.25
train_every: 4
batch_size: 32
tau: 1.0
target_update_interval: 10_000  # transitions
exploration_initial_eps: 1.0
action_masks: null  # null respects the env's action_masks() if it has that method; false ignores it
