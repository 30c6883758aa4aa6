"""Runs the Python that a test sends, in one long-lived process whose state forks can inherit."""

import os
import signal
import socket
import sys
import time
from _thread import start_new_thread

scope = {"os": os, "socket": socket, "time": time, "spawn": start_new_thread}


def run(code):
    try:
        expression = compile(code, "<test>", "eval")
    except SyntaxError:
        return exec(code, scope)
    return eval(expression, scope)


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
server = socket.create_server(("::", 8000), family=socket.AF_INET6, dualstack_ipv6=True)
# Setup that must not wait for the test.
for argument in sys.argv[1:]:
    run(argument)
print("serving")
while True:
    connection, _ = server.accept()
    with connection, connection.makefile() as request:
        try:
            reply = f"ok {run(request.read())}"
        except Exception as error:
            reply = repr(error)
        connection.sendall(reply.encode())
