defaults: [base/common, _self_]

id: CarRacing-v3
