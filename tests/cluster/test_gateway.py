from tests.cluster.kube import shard_set
from tests.cluster.programs import Script, trainer_pod


def test_64_http_games_end_as_they_would_have_although_a_pod_is_killed(namespace):
    env = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 30}}
    namespace.apply(shard_set("games", 2, env, gateway={"enabled": True}))
    namespace.ready("games")
    shards = namespace.pods("games")
    assert len(shards) == 2, "the gateway is outside the shards' selector"

    with (
        trainer_pod(namespace, "games") as python,
        Script(python, "games", "http://games-gateway:8000") as games,
    ):
        assert games.ask() == {"finished": 0}
        victim = next(pod for pod in shards if "slots_used 0.0" not in namespace.metrics(pod))
        address = namespace.get(f"pod/{victim}")["status"]["podIP"]
        namespace.crash(victim)
        namespace.kubectl("delete", f"pod/{victim}", "--grace-period=0", "--force")
        assert games.ask(address) == {"finished": 64}
    namespace.kubectl("delete", "ess/games")
