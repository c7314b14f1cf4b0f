"""Making envs, stepping them in this process or in workers, and restoring them in mid-episode.

`pool.EnvPool` is the VecEnv that training sees. It records each call in a `journal.Journal` and passes it on
to the hosts. A `host.Host` holds the envs of one process, which it makes from a `factory.Recipe`. On a
resume, `restore.EnvRestorer` replays the journal or loads a snapshot. Evaluation uses
`episode_pool.EpisodePool` instead, which gives each episode a new env.
"""
