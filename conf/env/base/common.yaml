# @package env
id: ???  # a Gymnasium id, module:Id-v0, or the import path of a class or a factory
n: 1
workers: auto  # processes that host the envs; 0 is in-process
vector: false  # use the registered id's own vector implementation
restore: auto  # how envs come back on a resume: auto | replay | snapshot | reset
seed_resets: false  # give every reset a seed, for an env that otherwise takes fresh entropy
step_timeout: null  # seconds after which a step or a reset counts as failed
max_restarts: 0  # how often one command goes back to the last checkpoint after an env has failed
kwargs: {}
eval_kwargs: {}  # laid over kwargs for evaluation
metrics: {}  # keys of info, and how each is reduced over an episode: sum | mean | max | min | last
atari: auto  # the standard Atari preprocessing; auto follows the id
wrappers: []
vec_wrappers: []
frame_stack: null  # null is 4 for Atari, and otherwise 1

# VecNormalize
normalize: false
norm_obs: true
norm_reward: true
norm_obs_keys: null  # of a Dict: null is every Box that is not an image
norm_gamma: null  # null is algo.gamma
clip_obs: 10.0
clip_reward: 10.0
