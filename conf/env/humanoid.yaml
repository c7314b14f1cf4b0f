defaults: [base/common, _self_]

id: Humanoid-v5
