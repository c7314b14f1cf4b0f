defaults: [base/common, _self_]

id: PongNoFrameskip-v4
