defaults: [base/common, _self_]

id: Hopper-v5
