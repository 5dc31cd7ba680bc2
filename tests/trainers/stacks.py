"""The envs that people train on, wrapped as CleanRL and Stable-Baselines3 wrap them.

Episodes are cut short, so that a test reaches a late one.
"""

import os

import gymnasium
import numpy as np
from gymnasium import wrappers

os.environ.setdefault("MUJOCO_GL", "disable")


def short(name, steps=25):
    return gymnasium.make(name, max_episode_steps=steps)


def cleanrl_atari():
    from stable_baselines3.common import atari_wrappers as atari

    env = wrappers.RecordEpisodeStatistics(short("ale_py:BreakoutNoFrameskip-v4", 260))
    env = atari.EpisodicLifeEnv(atari.MaxAndSkipEnv(atari.NoopResetEnv(env, noop_max=30), skip=4))
    env = wrappers.ResizeObservation(atari.ClipRewardEnv(atari.FireResetEnv(env)), (84, 84))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


def cleanrl_mujoco(name="Hopper-v5"):
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(short(name)))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda o: np.clip(o, -10, 10), env.observation_space)
    env = wrappers.NormalizeReward(env, gamma=0.99)
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def sb3_atari():
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    return AtariWrapper(Monitor(short("ale_py:BreakoutNoFrameskip-v4", 260)))


def sb3_mujoco():
    from stable_baselines3.common.monitor import Monitor

    return Monitor(short("HalfCheetah-v5"))


def lunar_lander():
    return cleanrl_mujoco("LunarLanderContinuous-v3")


def bipedal_walker():
    env = cleanrl_mujoco("BipedalWalker-v3")
    env.count_seen = lambda: env.get_wrapper_attr("obs_rms").count
    return env


def dm_control():
    return short("shimmy:dm_control/walker-walk-v0")


def point_maze():
    return short("gymnasium_robotics:PointMaze_UMaze-v3")


def adroit_hand():
    return short("gymnasium_robotics:AdroitHandDoor-v1")


def minigrid():
    from minigrid.wrappers import ImgObsWrapper, PositionBonus

    return ImgObsWrapper(PositionBonus(short("minigrid:MiniGrid-Dynamic-Obstacles-8x8-v0")))
