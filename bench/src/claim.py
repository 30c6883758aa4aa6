"""Claims a Sandbox through the stock SDK and runs a command. Prints the seconds until each has ended."""

import sys
import time

from k8s_agent_sandbox import models
from k8s_agent_sandbox.sandbox_client import SandboxClient

namespace, pool, command = sys.argv[1:]
connection: models.SandboxConnectionConfig = models.SandboxInClusterConnectionConfig()
if pool == "runc":
    # The SDK imports this at its first command.
    import grpc  # type: ignore[import-untyped]  # noqa: F401

    connection = models.SandboxdInClusterConnectionConfig(mode="in-cluster-pod-ip")
client: SandboxClient = SandboxClient(connection_config=connection)  # type: ignore[type-arg]

began = time.monotonic()
sandbox = client.create_sandbox(pool, namespace=namespace)
claimed = time.monotonic()
assert sandbox.commands is not None
result = sandbox.commands.run(command)
print(claimed - began, time.monotonic() - began)
assert sandbox.sandbox_id.startswith(pool), "the pool was empty"
assert result.stdout == "45\n", result
sandbox.terminate()
