defaults: [base/common, _self_]

id: Acrobot-v1
