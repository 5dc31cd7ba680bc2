"""PPO on CartPole, with evaluation in the background. Needs torch.

python examples/ppo.py [k8s://default/cartpole]
"""

import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributions import Categorical

import envshard
from envshard.rollout import Batch, Collector, EvalResult, Evaluator

Inputs = dict[str, Any]

ENVS, STEPS, UPDATES, EPOCHS, MINIBATCH = 16, 128, 30, 8, 512


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def explore(actor: nn.Module, inputs: Inputs) -> tuple[Any, Inputs]:
    choices = Categorical(logits=actor(torch.from_numpy(inputs["obs"])))
    actions = choices.sample()
    return actions.numpy(), {"log_prob": choices.log_prob(actions).numpy()}


@torch.no_grad()
def predict(net: nn.Module, inputs: Inputs) -> Any:
    return net(torch.from_numpy(inputs["obs"])).numpy()


def learn(
    actor: nn.Module, critic: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch
) -> None:
    targets = batch.returns(partial(predict, critic), gamma=0.99, lam=0.95)
    obs, actions, old_log_probs, returns = (
        torch.from_numpy(array[batch.valid])
        for array in (batch.obs, batch.actions, batch.extras["log_prob"], targets.astype("float32"))
    )
    advantages = returns - critic(obs).detach().squeeze(1)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs)).split(MINIBATCH):
            log_probs = Categorical(logits=actor(obs[rows])).log_prob(actions[rows])
            ratio = (log_probs - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
            error = (critic(obs[rows]).squeeze(1) - returns[rows]).square()
            optimizer.zero_grad()
            (error - gain).mean().backward()
            optimizer.step()


def report(result: EvalResult) -> None:
    print(f"mean return: {result.mean_return:.1f}")


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam(
        [{"params": actor.parameters(), "lr": 1e-3}, {"params": critic.parameters(), "lr": 5e-3}]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    with (
        envshard.connect(sys.argv[1])
        if sys.argv[1:]
        else envshard.local("CartPole-v1", shards=2) as pool
    ):
        collector = Collector(pool.vector(ENVS), seed=0)
        evaluator = Evaluator(pool, envs=10, on_end=report)
        evaluations = []
        for update in range(UPDATES):
            learn(actor, critic, optimizer, collector.collect(partial(explore, actor), STEPS))
            schedule.step()
            if update % 10 == 9:
                frozen = copy.deepcopy(actor)  # Training goes on while this one is evaluated.
                evaluations.append(
                    evaluator.submit(lambda x, net=frozen: predict(net, x).argmax(1), 10, seed=1000)
                )
        for evaluation in evaluations:
            evaluation.result()


if __name__ == "__main__":
    main()
