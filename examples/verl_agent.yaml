# Give this file to verl as actor_rollout_ref.rollout.agent.agent_loop_config_path, and choose it
# with actor_rollout_ref.rollout.agent.default_agent_loop=shard.
- name: shard
  _target_: envshard.adapters.verl.ShardAgentLoop
  target: ${oc.env:ENVSHARD_TARGET,"k8s://default/doors"}
  fault_reward: lowest  # For an episode that hangs or crashes by its own action.
