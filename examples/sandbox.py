"""Claims a Sandbox from the pool of sandbox-pool.yaml with the stock SDK, and suspends it with its processes."""

import sys

from k8s_agent_sandbox.gke_extensions.snapshots.podsnapshot_client import PodSnapshotSandboxClient

sandbox = PodSnapshotSandboxClient().create_sandbox("agent", namespace=sys.argv[1] if sys.argv[1:] else "default")
assert sandbox.commands is not None
print("claimed", sandbox.sandbox_id)
pid = sandbox.commands.run("sleep 86400 >/dev/null 2>&1 & echo $!").stdout.strip()
print("started process", pid)

assert sandbox.suspend(snapshot_before_suspend=False).success
print("suspended: it has no pod, and no memory on any node")
assert sandbox.resume().success
print("resumed: process", pid, "is still", sandbox.commands.run(f"cat /proc/{pid}/comm").stdout.strip())
sandbox.terminate()
