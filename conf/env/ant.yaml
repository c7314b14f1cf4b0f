defaults: [base/common, _self_]

id: Ant-v5
