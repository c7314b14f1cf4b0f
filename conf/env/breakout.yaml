defaults: [base/common, _self_]

id: BreakoutNoFrameskip-v4
