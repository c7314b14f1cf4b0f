best_model:
  source: eval  # eval | train: the rolling training return, where no second env can exist
  window: 20  # with source=train: episodes in the rolling mean
  every: 1_000  # with source=train: transitions between looks at it
