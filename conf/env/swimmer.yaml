defaults: [base/common, _self_]

id: Swimmer-v5
