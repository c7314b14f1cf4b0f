app_name: rlframe
header: ""
footer: ""
template: |
  rlframe trains Stable-Baselines3 agents. Repeat a command and it resumes, or says that it has finished.

  Train
    python -m rlframe algo=sac env.n=20                    20 envs, the same updates per transition as one
    python -m rlframe algo=ppo env=cartpole seed=1
    python -m rlframe env.id=Hopper-v5 env.normalize=true total_timesteps=1e6
    python -m rlframe algo.learning_rate=lin_3e-4 'algo.policy_kwargs.net_arch=[64,64]'
    python -m rlframe buffer=memory buffer.limit=8GB       as many transitions as fit
    python -m rlframe env.id=my_envs.Maze env.kwargs.size=9    your own env, from this directory
    python -m rlframe name=again                           a second run of the same settings
    python -m rlframe restart=true                         move the run aside and start again

  Sweep
    python -m rlframe -m algo=sac,td3 seed=0,1,2           one after another; finished runs are skipped
    python -m rlframe -m seed=0,1,2 hydra/launcher=local   in parallel, sharing the cores
    python -m rlframe -m seed=0,1,2 hydra/launcher=slurm hydra.launcher.partition=short
    python -m rlframe -m algo=sac hydra/sweeper=optuna hydra.sweeper.n_trials=50

  Manage (each takes --help)
    python -m rlframe check OVERRIDES                      rehearse a run: is the env sound, is a resume exact?
    python -m rlframe status [DIR] [--json]                every run under DIR
    python -m rlframe resume DIR                           the unfinished ones, from their stored configs
    python -m rlframe reproduce RUN [--diff]               train again from the stored code, and compare
    python -m rlframe prune DIR [--yes]                    free the disk that finished runs hold
    python -m rlframe export RUN --out FILE                a run's policy (.onnx) or replay buffer
    python -m rlframe eval RUN                             score a saved policy, watch it or record a video
    python -m rlframe report DIR --out FOLDER              curves and tables across seeds and envs
    python -m rlframe import-zoo FILE --out FOLDER         RL Zoo hyperparameters as experiment configs

  Look
    python -m rlframe algo=td3 --cfg job --resolve         every key, with the value that it would get
    tensorboard --logdir outputs

  Choose with GROUP=OPTION (files in ./conf add your own)
    algo        ${options:algo}
    env         ${options:env}
    buffer      ${options:buffer}
    callbacks   a list of: ${options:callbacks}
    experiment  ${options:experiment}

  Hydra's own flags: python -m rlframe --hydra-help
