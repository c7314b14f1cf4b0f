defaults: [base/common, _self_]

policy: fraction
fraction: 1.0  # of total_timesteps: 1 never forgets, 0.1 keeps recent data. A prefill is added on top
