defaults: [base/common, _self_]

id: HalfCheetah-v5
