import os
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from envshard.errors import UsageError
from envshard.sandbox import Result, Sandbox, SandboxError, site
from tests.sandbox.confined.conftest import IS_GVISOR, hosts_of, only_on


def test_a_command_gives_its_outputs_and_its_code(box):
    assert box.run("python main.py; pwd >&2; exit 3") == Result(3, "hi\n", "/workspace\n")
    assert box.run(r"printf 'é\377'").stdout == "é\ufffd"
    assert box.run("cat").exit_code == 0
    assert box.run("if then").exit_code == 2


def test_files_go_in_and_out_under_any_name(box, tmp_path):
    name = "a b/-c $(d) 'é'\n.txt"
    box.write(name, data := bytes(range(256)) * 5000)
    assert box.read(name) == data
    box.write("empty", "")
    assert box.read("/workspace/empty") == b""
    with pytest.raises(FileNotFoundError, match="nothing"):
        box.read("nothing")
    with pytest.raises(OSError, match="no file"):
        box.read("/dev/zero")
    (tmp_path / "run.sh").write_text("#!/bin/sh\necho $GREETING $PWD\n")
    (tmp_path / "run.sh").chmod(0o755)
    with Sandbox(tmp_path, workdir="/app", env={"GREETING": "a 'b'"}) as other:
        assert other.run("./run.sh").stdout == "a 'b' /app\n"


def test_no_path_leads_outside(box, tmp_path):
    (secret := tmp_path / "secret").write_text("decoy")
    box.run(f"ln -s {secret} link; ln -s {tmp_path} folder")
    for path in (f"../../../..{secret}", "link", "folder/secret"):
        with pytest.raises(FileNotFoundError):
            box.read(path)
    box.write(f"../../../..{secret}", "changed")
    box.write("link", "changed")
    box.add({"folder/new": "x", f"../../..{tmp_path}/newer": "x"})
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("secret", "decoy")]


def test_siblings_listen_on_one_port_and_servers_end_with_their_sandbox():
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8000/id').read())"
    with Sandbox({"id": "a"}) as first, Sandbox({"id": "b"}) as second:
        for each in (first, second):
            each.run("setsid python -u -m http.server 8000 >log 2>&1 &")
            each.run("until grep -q Serving log; do sleep 0.01; done")
        assert first.run("sleep 100", timeout=0.1).exceeded == "timeout"
        said = [each.run(f'python -c "{fetch}"').stdout for each in (first, second)]
        assert said == ["b'a'\n", "b'b'\n"]
        servers = hosts_of("http.server")
    assert len(servers) == 2 and not psutil.wait_procs(servers, 30 * IS_GVISOR)[1]
    with pytest.raises(UsageError, match="closed"):
        first.run("true")


def test_a_killed_holder_leaves_no_process():
    source = "import envshard.sandbox as s; b = s.Sandbox(); b.run('sleep 999 &'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", source], **pipes) as holder:
        holder.stdout.readline()
        family = psutil.Process(holder.pid).children(recursive=True)
        holder.kill()
    assert len(family) >= 3 and not psutil.wait_procs(family, 30)[1]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"memory": "lots"}, "memory"),
        ({"processes": 0}, "processes"),
        ({"env": {"A B": "c"}}, "A B"),
        ({"network": "yes"}, "network"),
        ({"network": ["https://a.test/"]}, "no HOST"),
        ({"user": "ada"}, "no user 'ada'"),
        ({"files": "/etc"}, "map names to contents"),
        ({"files": {"a": 1}}, "'a'"),
        ({"files": Path("/nowhere")}, "no folder"),
        ({"image": "Not An Image"}, "Not An Image"),
    ],
)
def test_a_wrong_argument_is_named(arguments, said):
    with pytest.raises((ValueError, TypeError), match=said):
        Sandbox(**arguments)


def test_a_missing_program_says_what_to_install(box, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(SandboxError, match="apt install skopeo"):
        Sandbox(image="oci:/nowhere")


def test_the_envs_own_package_is_hidden_among_those_that_are_installed(monkeypatch):
    monkeypatch.setattr(site.current, "hidden", lambda: [Path(psutil.__file__).parent])
    with Sandbox() as box:
        assert box.run("python -c 'import msgspec'").exit_code == 0
        assert box.run(f"ls {Path(psutil.__file__).parent}") == Result(0, "", "")


def test_root_does_what_it_does_in_a_container(box):
    script = """set -e
    echo ada:x:1000:1000::/home/ada:/bin/sh >>/etc/passwd; echo lab:x:77:ada >>/etc/group
    echo x >f; chmod 0 f; echo y >>f; chown ada:77 f; tar cf t f; rm f; tar xf t; stat -c %u:%g f
    cp /usr/bin/id own; chmod 4755 own; grep -c ^ssh /etc/services; ls -d /run /var/tmp
    python -c 'import multiprocessing as m, pty, socket; m.Lock(); pty.openpty()
socket.create_server(("", 80))'"""
    assert box.run(script) == Result(0, "1000:77\n1\n/run\n/var/tmp\n", "")
    as_ada = box.run("id -G; ./own -u; echo $HOME >/dev/stdout; cat f", user="ada")
    own = 1000 if IS_GVISOR else 0  # gVisor has no set-id programs.
    assert as_ada.stdout == f"1000 77\n{own}\n/home/ada\n" and "denied" in as_ada.stderr
    assert box.run("id -u; id -g", user="5:6").stdout == "5\n6\n"
    assert box.run("true", user="bob") == Result(
        126, "", "[Errno 3] the sandbox has no user 'bob'\n"
    )


def test_an_error_reads_as_it_does_in_a_shell(box):
    for command in ("if then", "nosuch", "echo $0; echo a\necho 'b"):
        plain = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
        assert box.run(command) == Result(plain.returncode, plain.stdout, plain.stderr)


@only_on("native")
def test_a_sparse_file_counts_for_what_it_holds_and_is_copied_so(box):
    assert box.run("truncate -s 9G holes; echo end >>holes") == Result(0, "", "")
    data = pickle.dumps(box)
    assert len(data) < 2**22
    with pickle.loads(data) as copy:
        said = copy.run("stat -c %s holes; tail -c 4 holes; du -m holes").stdout.split()
    assert said[:2] == [str(9 * 2**30 + 4), "end"] and int(said[2]) <= 2


def test_a_file_that_is_added_again_is_newer(box):
    for number in (1, 2):
        box.add({"m.py": f"print({number})"})
        assert box.run("find -name m.py -mmin -1").stdout == "./m.py\n"


def test_a_search_for_python_does_not_find_ours(box):
    assert box.run("cat /proc/1/comm /proc/1/cmdline").stdout.strip("\0") == "init\ninit"
