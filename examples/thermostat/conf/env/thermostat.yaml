defaults: [base/common, _self_]

id: thermostat.Thermostat
n: 4
kwargs:
  max_episode_steps: 50
