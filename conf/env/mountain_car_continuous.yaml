defaults: [base/common, _self_]

id: MountainCarContinuous-v0
