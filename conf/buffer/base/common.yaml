# @package buffer
storage: auto  # auto | plain | frames, which holds each frame of an image once, compressed
her: false  # hindsight experience replay
prioritized: null  # draw transitions by their errors. null is true for algo=rainbow, and false otherwise
alpha: 0.5  # the priorities' exponent; 0 draws uniformly
beta: 0.4  # the importance weights' exponent, which moves to final_beta over total_timesteps
final_beta: 1.0
_target_: null  # your own replay buffer class
kwargs: {}  # for that class, or for HER
prefill: null  # transitions to start with: an .npz, a Minari dataset, an SB3 .pkl, a run, or a list of them
demonstrations: null  # the same sources, kept apart from the buffer: half of each batch, or what algo=bc clones
