# @package algo
defaults: [common, _self_]

replay_ratio: 1  # updates per transition
train_every: 1  # transitions between updates
learning_starts: 100
batch_size: 256
gamma: 0.99
n_steps: 1  # n-step returns
optimize_memory_usage: false

# Derived from the keys above and from `buffer`. One that you set keeps SB3's meaning.
gradient_steps: null
train_freq: null
buffer_size: null
replay_buffer_class: null
replay_buffer_kwargs: null
