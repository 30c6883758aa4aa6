"""Runs a command through the Python client, which opens no input, and prints its output and exit code."""

import sys

from kubernetes import client, config, stream

namespace, pod = sys.argv[1:]
config.load_kube_config()
session = stream.stream(
    client.CoreV1Api().connect_get_namespaced_pod_exec,
    pod,
    namespace,
    container="main",
    command=["sh", "-c", "echo a; sleep 2; echo b; exit 5"],
    stdout=True,
    stderr=True,
    _preload_content=False,
)
session.run_forever(timeout=300)
print(*session.read_stdout().split(), session.returncode)
