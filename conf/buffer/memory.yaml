defaults: [base/common, _self_]

policy: memory
limit: 1GB  # as many transitions as fit
