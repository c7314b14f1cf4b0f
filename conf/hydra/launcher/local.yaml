# Parallel jobs on this machine, through hydra-joblib-launcher.
defaults: [joblib, _self_]

n_jobs: -1  # as many as the cores hold, given threads and env.workers
batch_size: "1"  # or short runs would teach joblib to hand one worker several long ones
