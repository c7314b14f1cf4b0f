defaults: [base/common, _self_]

policy: per_env
size: 50_000  # transitions for each env
