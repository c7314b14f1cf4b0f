# @package algo
defaults: [on_policy, _self_]

learning_rate: ${tuned:learning_rate,3e-4}
batch_size: ${tuned:batch_size,64}
n_epochs: ${tuned:n_epochs,10}
clip_range: ${tuned:clip_range,0.2}
clip_range_vf: ${tuned:clip_range_vf,null}
ent_coef: ${tuned:ent_coef,0.0}
vf_coef: ${tuned:vf_coef,0.5}
max_grad_norm: ${tuned:max_grad_norm,0.5}
target_kl: ${tuned:target_kl,null}
