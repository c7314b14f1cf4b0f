defaults: [base/common, _self_]

id: CartPole-v1
