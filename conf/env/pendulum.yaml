defaults: [base/common, _self_]

id: Pendulum-v1
