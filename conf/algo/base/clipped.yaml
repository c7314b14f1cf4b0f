# @package algo
defaults: [on_policy, _self_]

learning_rate: 3e-4
batch_size: 64
n_epochs: 10
clip_range: 0.2
clip_range_vf: null
ent_coef: 0.0
vf_coef: 0.5
max_grad_norm: 0.5
target_kl: null
