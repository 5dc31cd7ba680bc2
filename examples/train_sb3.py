"""Stable-Baselines3 on shards. Needs the `sb3` extra."""

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import envshard
from envshard.adapters.sb3 import ShardVecEnv

with envshard.local(lambda: Monitor(gymnasium.make("CartPole-v1")), shards=2) as pool:
    envs = ShardVecEnv(pool, 8)
    model = PPO("MlpPolicy", envs, n_steps=128, seed=0)
    print("mean return before:", evaluate_policy(model, envs, 24, deterministic=False)[0])
    model.learn(8192)
    print("mean return after:", evaluate_policy(model, envs, 24, deterministic=False)[0])
