defaults: [base/common, _self_]

id: LunarLander-v3
