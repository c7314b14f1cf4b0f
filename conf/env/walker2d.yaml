defaults: [base/common, _self_]

id: Walker2d-v5
