eval:
  every: ${tuned:callbacks.eval.every,10_000}  # transitions
  episodes: ${tuned:callbacks.eval.episodes,10}
  deterministic: ${tuned:callbacks.eval.deterministic,true}
  max_steps: 30_000  # an episode is cut here, so that an endless env cannot hang the run
  video: false  # a film of each evaluation's first episode, in TensorBoard
