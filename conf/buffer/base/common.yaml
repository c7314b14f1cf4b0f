# @package buffer
storage: auto  # auto | plain | frames, which holds each frame of an image once, compressed
her: false  # hindsight experience replay
_target_: null  # your own replay buffer class
kwargs: {}  # for that class, or for HER
prefill: null  # transitions to start with: an .npz, a Minari dataset, an SB3 .pkl, a run, or a list of them
demonstrations: null  # the same sources, kept apart from the buffer: half of each batch, or what algo=bc clones
