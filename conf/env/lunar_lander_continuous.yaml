defaults: [base/common, _self_]

id: LunarLanderContinuous-v3
