defaults: [base/common, _self_]

policy: total
size: 1_000_000  # transitions, whatever env.n
