"""Envs that come vectorised: Gymnasium's VectorEnv and SB3's VecEnv, made to step as a pool of envs does."""
