"""The files of examples/kubernetes, with only their image names changed."""

import pytest

import envshard
from tests.cluster.kube import ROOT, eventually, image


def example(path):
    text = (ROOT / "examples/kubernetes" / path).read_text()
    text = text.replace("localhost/envshard:0.5.0", image())
    return text.replace("localhost/corridor:1", image("-corridor"))


@pytest.fixture(scope="module")
def examples(namespace):
    for path in ("own-image/set.yaml", "configmap.yaml"):
        namespace.kubectl("apply", "-f", "-", stdin=example(path))
    namespace.ready("corridor", "guess")
    yield namespace
    namespace.kubectl("delete", "ess", "corridor", "guess")


def test_an_env_in_its_own_image(examples):
    with envshard.connect(examples.target("corridor")) as pool:
        for kwargs, rewards in ((None, [0, 0, 1]), ({"length": 2}, [0, 1])):
            env = pool.env(kwargs=kwargs)
            env.reset()
            assert [env.step(1)[1] for _ in rewards] == rewards


def test_an_env_from_a_configmap(examples):
    with envshard.connect(examples.target("guess")) as pool:
        env = pool.env()
        assert env.reset(seed=1)[0] == "Guess my number, from 1 to 100."
        replies = (env.step(str(number))[0] for number in range(1, 101))
        assert next(reply for reply in replies if reply != "Higher.") == "Right."


def test_the_trainer_job_learns(cartpole):
    def conditions(job):
        return {each["type"] for each in cartpole.get(job)["status"].get("conditions", [])}

    manifest = example("trainer-job.yaml")
    cartpole.kubectl("apply", "-f", "-", stdin=manifest)
    try:
        job = "job/cartpole-trainer"
        eventually("the job's end", lambda: conditions(job) & {"Complete", "Failed"})
        log = cartpole.kubectl("logs", job)
        assert cartpole.get(job)["status"].get("succeeded"), log
    finally:
        cartpole.kubectl("delete", "-f", "-", stdin=manifest)
    returns = [int(line.split()[-1]) for line in log.splitlines() if line.startswith("generation")]
    assert returns[0] < 200 < 400 < returns[-1]
