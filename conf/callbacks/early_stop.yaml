early_stop:
  reward_threshold: null  # finish once an evaluation's mean return reaches this
  metric: return  # what the keys below go by: return | success_rate | one of env.metrics
  mode: max  # max | min
  threshold: null  # finish once an evaluation's metric reaches this
  patience: null  # finish after this many evaluations without improvement
  min_delta: 0.0  # what counts as improvement
  min_evaluations: 0  # before which patience does not run out
