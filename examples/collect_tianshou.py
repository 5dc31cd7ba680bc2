"""Tianshou's collector on shards. Needs the `tianshou` extra."""

from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.utils.net.common import Net

import envshard
from envshard.adapters.tianshou import ShardVectorEnv

with envshard.local("CartPole-v1", shards=2) as pool:
    envs = ShardVectorEnv(pool, 8)
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[64])
    policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space[0])
    collector = Collector(policy, envs, VectorReplayBuffer(20_000, len(envs)))
    stats = collector.collect(n_episode=16, reset_before_collect=True)
    print("mean return:", stats.returns.mean())
