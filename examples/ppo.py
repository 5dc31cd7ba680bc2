"""PPO on CartPole, with evaluation in the background. Needs torch.

python examples/ppo.py [k8s://default/cartpole] [--resume]

On SIGTERM it saves a checkpoint and stops. Resumed, it ends with the weights of an unbroken run.
"""

import argparse
import copy
import hashlib
import signal
import threading
from functools import partial
from pathlib import Path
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
    print(f"mean return: {result.mean_return:.1f}", flush=True)


def save(path: Path, envs: envshard.RemoteVectorEnv, parts: list[Any]) -> None:
    states = [part.state_dict() for part in parts]
    state = {"envs": envs.save(), "parts": states, "random": torch.get_rng_state()}
    torch.save(state, draft := path.with_suffix(".draft"))
    draft.replace(path)  # So that a kill in the middle leaves the last checkpoint whole.


def main(target: str | None, checkpoint: Path, resume: bool) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam(
        [{"params": actor.parameters(), "lr": 1e-3}, {"params": critic.parameters(), "lr": 5e-3}]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    with envshard.connect(target) if target else envshard.local("CartPole-v1", shards=2) as pool:
        saved = torch.load(checkpoint, weights_only=False) if resume else None
        envs = pool.restore(saved["envs"]) if saved else pool.vector(ENVS)
        collector = Collector(envs, seed=0)
        parts = [actor, critic, optimizer, schedule, collector]
        if saved:
            torch.set_rng_state(saved["random"])
            for part, state in zip(parts, saved["parts"], strict=True):
                part.load_state_dict(state)
        evaluator = Evaluator(pool, envs=10, on_end=report)
        for update in range(schedule.last_epoch, UPDATES):
            if preempted.is_set():
                save(checkpoint, envs, parts)
                print(f"saved {checkpoint} after {update} updates; go on with --resume")
                return
            learn(actor, critic, optimizer, collector.collect(partial(explore, actor), STEPS))
            schedule.step()
            print(f"update {update + 1} of {UPDATES}", flush=True)
            if update % 10 == 9:
                frozen = copy.deepcopy(actor)  # Training goes on while this one is evaluated.
                evaluation = evaluator.submit(
                    lambda x, net=frozen: predict(net, x).argmax(1), 10, seed=1000
                )
        weights = nn.utils.parameters_to_vector(actor.parameters()).detach().numpy()
        final = evaluation.result().mean_return
        print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}, final mean return {final:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", nargs="?")
    parser.add_argument("--checkpoint", type=Path, default="ppo.pt", help="written on SIGTERM")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    main(**vars(parser.parse_args()))
