checkpoint:
  every: 10_000  # transitions, or null
  every_minutes: 10  # or null
  keep: 2  # a number, or all
  save_replay_buffer: true
  save_vecnormalize: true
