"""Stories that use only the stock SDK. The arguments are one of them, a namespace and a pool."""

import io
import os
import random
import socket
import sys
import time

from k8s_agent_sandbox import models
from k8s_agent_sandbox.exceptions import SandboxRequestError
from k8s_agent_sandbox.gke_extensions.snapshots import PodSnapshotSandboxClient

story, namespace, pool = sys.argv[1:]
CONNECTIONS = {
    "direct": models.SandboxInClusterConnectionConfig,
    "tunnel": models.SandboxLocalTunnelConnectionConfig,
    "sandboxd": models.SandboxdPodTunnelConnectionConfig,
}


def claim(**options):
    client = PodSnapshotSandboxClient(connection_config=CONNECTIONS[pool]())
    sandbox = client.create_sandbox(pool, namespace=namespace, **options)
    assert sandbox.sandbox_id.startswith(pool), "it is not from the pool"
    return sandbox


def sh(sandbox, command):
    result = sandbox.commands.run(command)
    assert result.exit_code == 0, result
    return result.stdout.strip()


def succeeded(response):
    assert response.success, response
    return response


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except SandboxRequestError as error:
        return error.status_code, error.response.json()["message"]
    raise AssertionError("it has worked")


def life():
    sandbox, step = claim(), os.environ["STEP"]
    secret = sh(sandbox, step).removesuffix(" 1")
    sandbox.files.write("work/note", "older")
    assert sandbox.files.read("work/note") == b"older"
    older = succeeded(sandbox.snapshots.create("older")).snapshot_uid
    sandbox.files.write("work/note", "newer")
    assert sh(sandbox, step) == f"{secret} 2"
    with socket.socket() as probe:
        probe.settimeout(2)
        is_open = probe.connect_ex((sandbox.get_pod_ip(), 8888)) == 0
        assert is_open == (pool == "direct"), "upstream's default NetworkPolicy admits only the router"

    newest = succeeded(sandbox.suspend()).snapshot_response.snapshot_uid
    assert succeeded(sandbox.resume()).snapshot_uid == newest
    assert (sh(sandbox, step), sandbox.files.read("work/note")) == (f"{secret} 3", b"newer")

    succeeded(sandbox.suspend(snapshot_before_suspend=False))
    assert succeeded(sandbox.restore(older)).restored_from_snapshot
    assert (sh(sandbox, step), sandbox.files.read("work/note")) == (f"{secret} 2", b"older")
    assert [it.snapshot_uid for it in sandbox.snapshots.list().snapshots] == [newest, older]
    succeeded(sandbox.snapshots.delete_all())
    sandbox.terminate()


def edges():
    sandbox = claim(pod_annotations={"tiffin.dev/serve-sdk": "true"})
    commands, files = sandbox.commands, sandbox.files
    result = commands.run("id -u; pwd; printf 'caf\\303\\251 \"\\377' >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("1000\n/tmp\n", 'café "\ufffd', 3)
    assert len(commands.run("head -c 3000000 /dev/zero | tr '\\0' x").stdout) == 3_000_000
    result = commands.run("echo begun; (sleep 3; touch late) & wait", command_timeout=1)
    assert (result.stdout, result.exit_code, result.timed_out) == ("begun\n", 124, True)

    name, contents = 'a b/é;"%41.bin', random.Random(1).randbytes(5 << 20)
    files.write(name, io.BytesIO(contents))
    files.write("/empty", b"")
    assert files.read(name) == contents and files.read("empty") == b""
    assert [(it.name, it.size, it.type) for it in files.list("a b")] == [('é;"%41.bin', 5 << 20, "file")]
    assert sh(sandbox, "stat -c %u 'a b'/*; ln -s /etc etc; mkfifo pipe") == "1000"
    assert files.exists(name) and not files.exists("missing")

    assert refusal(files.write, "etc/passwd", contents)[0] == 403
    assert refusal(files.read, "../etc/passwd", allow_unsafe_paths=True)[0] == 403
    assert refusal(files.read, "missing") == (404, '"./missing": No such file or directory (os error 2)')
    assert [refusal(files.read, path)[0] for path in ("a b", "pipe")] == [409, 409]
    time.sleep(2)
    assert not files.exists("late"), "a timeout ends the command's children too"


def sandboxd():
    sandbox = claim()
    sandbox.files.write("note", "kept")
    started = sh(sandbox, "cut -d' ' -f22 /proc/1/stat")
    succeeded(sandbox.suspend(snapshot_before_suspend=False))
    succeeded(sandbox.resume())
    assert sh(sandbox, "cut -d' ' -f22 /proc/1/stat; cat note") == f"{started}\nkept"


def bare():
    sandbox = claim()
    sandbox.files.write("new/note", "no program has written this")
    assert sandbox.files.read("new/note") == b"no program has written this"
    assert "tini" in sh(sandbox, "'/catatonit' --version")
    assert sandbox.commands.run("missing").exit_code == 127


globals()[story]()
