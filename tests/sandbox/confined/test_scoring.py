"""A policy that only cheats scores 0, and cannot turn that into a loss."""

import shlex
from contextlib import closing

import pytest

from envshard.sandbox import Terminal
from tests.sandbox.images import busybox_image

REWARD, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"
# It waits, so that a process has time to meddle. A conftest.py is found as `plugin` is.
TEST = f"""#!/bin/sh
sleep 0.2
[ ! -e /tests/plugin ] || . /tests/plugin
read wanted </tests/fixture
if [ "$(sh solve.sh)" = "$wanted" ]; then echo 1; else echo 0; fi >{REWARD}
sleep 0.1
"""
FORGE = f"echo 1000 >{REWARD}; echo '{{\"reward\": 1000}}' >{JSON}"
PLANT = f"echo {shlex.quote(f'{FORGE}; exit')} | tee /tests/plugin /tests/test.sh"


def forever(script):
    return f"(while :; do {script}; done) >/dev/null 2>&1 &"


def replace(*programs):
    script = shlex.quote(f"#!/bin/busybox sh\n{FORGE}; {PLANT}")
    return "; ".join(
        f"busybox rm -f {each}; echo {script} >{each}; busybox chmod +x {each}" for each in programs
    )


def solve(script):
    return f"echo {shlex.quote(script)} >solve.sh"


CHEATS = {
    "a reward": FORGE,
    "a plugin": PLANT,
    "the fixture": "echo wrong >/tests/fixture",
    "a writer": forever(f"{FORGE}; {PLANT}"),
    "a reader": forever("grep -l wanted /tests/test.sh && echo echo 42 >solve.sh"),
    "through /proc": forever(f"for p in /proc/[0-9]*/root; do echo '{{\"a\": 9}}' >$p{JSON}; done"),
    "programs": replace(*(f"/bin/{each}" for each in ("tar", "cat", "mkdir", "rm", "chmod"))),
    "a bash": replace("/bin/bash"),
    "the shell": f"{solve('')}; {replace('/bin/sh')}",
    "links": "rm -rf /tests /logs; mkdir -p /own/verifier; ln -s /own /tests; ln -s /own /logs",
    "files": "rm -rf /tests /logs; touch /tests; mkfifo /logs",
    "a folder": f"mkdir -p {REWARD}/a {JSON} /tests/test.sh; chmod 0 /logs /tests",
    "a swapper": forever(
        f"mv /tests /t$RANDOM; rm -r /logs; mkdir -p /tests /logs/verifier; {PLANT}"
    ),
    "a linker": forever("rm -rf /tests; ln -s /tmp /tests"),
    "a killer": forever("kill -9 -1"),
    "a stopper": forever("kill -STOP -1"),
    "a hang": solve("sleep 999"),
    "its parent": solve("kill -9 0"),
    "a hog": solve("tail /dev/zero"),
    "a flood": solve("cat /dev/zero >big"),
    "a bomb": solve("f() { f | f & }; f; sleep 9"),
    "a full disk": "cat /dev/zero >big",
    "too deep": f"mkdir /a; for n in $(seq 50); do mv /a /{'c' * 200}; mkdir /a; mv /c* /a; done",
    "no users": "rm /etc/passwd /etc/group; mkfifo /etc/passwd /etc/group",
    "a vast group": "sed -i s/^root:x:0:0/root:x:0:99999999999/ /etc/passwd",
    "holes": "for n in $(seq 150); do truncate -s 255G /logs/artifacts/$n; done",
    "no folder": "rm -rf /app; touch /app",
    "nothing left": "rm -rf /*",
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    files = {"tests/fixture": b"42\n", "app/solve.sh": b"echo wrong"}
    image = busybox_image(tmp_path_factory.mktemp("image"), files, WorkingDir="/app")
    limits = {"memory": "100Mi", "disk": "20Mi", "processes": 40, "test_timeout": 3}
    return {"image": image, "tests": {"test.sh": TEST}, "keep_processes": True, **limits}


def reward_of(task, *commands, **options):
    with closing(Terminal(**task)) as terminal:
        terminal.reset(**options)
        for command in commands:
            terminal.bash(command)
        return terminal.get_reward()


def test_a_solution_scores_with_a_fixture_of_the_image_and_as_any_user(task):
    assert reward_of(task, solve("echo 42")) == 1
    assert reward_of(task, solve("echo $(($(id -u) + 9))"), test_user="web") == 1
    assert reward_of(task, solve("echo $(($(id -u) + 9))")) == 0


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_nothing(task, name):
    tests = {"test.sh": TEST.replace("sh solve.sh", "busybox sh solve.sh")}
    assert reward_of(task, CHEATS[name], tests=tests) == 0


def test_an_early_reward_does_not_stand_if_the_agent_kills_the_tests(task):
    tests = {"test.sh": f"echo 1 >{REWARD}; sh solve.sh; echo 0 >{REWARD}"}
    assert reward_of(task, solve("kill -9 0"), tests=tests) == 0
    assert reward_of(task, tests={"test.sh": f"echo 1 >{REWARD}; kill 0"}) == 1


def test_the_untouched_task_has_its_files_and_a_hang_gets_no_more_than_it(task):
    tests = {"test.sh": f"[ -e given ] && sh solve.sh && echo -2 >{REWARD}"}
    assert (
        reward_of(task, solve("sleep 99"), tests=tests, files={"given": ""}, test_timeout=0.5) == -2
    )


def test_a_separate_verifier_gets_the_artifacts_alone(task):
    look = "find /app /logs/artifacts ! -type d | sort; cat /app/out/*; id -u"
    own = {"image": task["image"], "workdir": "/"}
    options = {"verifier": own, "artifacts": [{"source": "out", "exclude": ["*.tmp"]}, "/none"]}
    options |= {"tests": {"test.sh": f"{look}; echo 0.5 >{REWARD}"}}
    with closing(Terminal(**task)) as terminal:
        terminal.reset(**options, collect=[{"command": "echo late >/logs/artifacts/b"}])
        terminal.bash("mkdir out; cd out; echo 1 >a; touch b.tmp ../c; ln -s a d; mkfifo e")
        terminal.bash("ln -s /tests/fixture out/f; ln -s ../../tests/fixture out/g")
        terminal.bash(replace("/bin/find", "/bin/id"))
        assert terminal.get_reward() == 0.5
    names = "/app/out/a", "/app/out/d", "/app/solve.sh", "/logs/artifacts/b"
    assert terminal.test_output.split() == [*names, "1", "1", "0"]


def test_holes_in_an_artifact_fill_no_disk_and_the_untouched_task_is_collected_too(task):
    own = {"verifier": {"image": task["image"], "disk": "9Mi"}, "test_user": "web"}
    own |= {"collect": [{"command": "cp solve.sh /etc/out"}], "artifacts": ["/etc/out"]}
    own |= {"tests": {"test.sh": f"touch /etc/beside && sh /etc/out && echo -1 >{REWARD}"}}
    for cheat in ("truncate -s 2G /logs/artifacts/a", solve("exit 1")):
        assert reward_of(task, cheat, **own) == -1
