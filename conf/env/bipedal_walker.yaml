defaults: [base/common, _self_]

id: BipedalWalker-v3
