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
        victim = next(pod for pod in shards if namespace.metric(pod, "slots_used"))
        address = namespace.get(f"pod/{victim}")["status"]["podIP"]
        namespace.crash(victim)
        namespace.kubectl("delete", f"pod/{victim}", "--grace-period=0", "--force")
        assert games.ask(address) == {"finished": 64}
    namespace.kubectl("delete", "ess/games")


def test_no_request_fails_while_the_gateway_is_rolled_and_then_evicted(namespace):
    env = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 10}}
    # Longer than any test waits, so a gateway must leave because it is done.
    namespace.apply(shard_set("rolled", 1, env, gateway={"enabled": True}, drainSeconds=3600))
    namespace.ready("rolled")
    namespace.wait("jsonpath={.spec.strategy.type}=RollingUpdate", "deployment/rolled-gateway")
    with (
        trainer_pod(namespace, "rolled") as python,
        Script(python, "players", "rolled-gateway") as players,
    ):
        assert players.ask() == []
        (first,) = namespace.pods("rolled", "gateway")
        namespace.patch(
            "ess/rolled", spec={"gateway": {"resources": {"limits": {"memory": "1Gi"}}}}
        )
        namespace.wait("delete", f"pod/{first}")
        (second,) = namespace.pods("rolled", "gateway")
        assert namespace.metric(second, "gateway_adopted_total") > 0
        namespace.evict(second)
        namespace.wait("delete", f"pod/{second}")
        assert players.ask() == []
    namespace.kubectl("delete", "ess/rolled")


def test_players_who_retry_lose_nothing_to_one_fault_at_a_time(namespace):
    env = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 10}}
    namespace.apply(shard_set("hurt", 2, env, gateway={"enabled": True}))
    namespace.ready("hurt")
    with (
        trainer_pod(namespace, "hurt") as python,
        Script(python, "players", "hurt-gateway", "retry") as players,
    ):
        (gateway,), (shard, _) = namespace.pods("hurt", "gateway"), namespace.pods("hurt")
        for pod, count in ((gateway, 1), (shard, 1), (gateway, 2)):
            assert players.ask() == []
            namespace.crash(pod, count)
        assert players.ask() == []
        assert namespace.metric(gateway, "gateway_adopted_total") >= 32
        assert namespace.metric(gateway, "gateway_lost_total") == 0
    namespace.kubectl("delete", "ess/hurt")
