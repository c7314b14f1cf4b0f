defaults: [base/common, _self_]

id: MountainCar-v0
