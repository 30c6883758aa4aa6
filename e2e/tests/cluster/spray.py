"""Sends each kind of packet to the lab's canary, a few times a second."""

import os
import socket
import time
from _thread import start_new_thread

rounds = 0


def send(family, kind, protocol, address, payload):
    try:
        with socket.socket(family, kind | socket.SOCK_NONBLOCK, protocol) as sender:
            sender.connect(address)
            sender.send(payload)
    except OSError:
        pass


def spray():
    global rounds
    for _ in range(3000):
        for family, host, icmp, echo in [
            (socket.AF_INET, os.environ["CANARY_IPV4"], 1, b"\x08\0\xf7\xff\0\0\0\0"),
            (socket.AF_INET6, os.environ["CANARY_IPV6"], 58, b"\x80\0\0\0\0\0\0\0"),
        ]:
            send(family, socket.SOCK_STREAM, 0, (host, 443), b"")
            send(family, socket.SOCK_DGRAM, 0, (host, 443), b"small")
            send(family, socket.SOCK_DGRAM, 0, (host, 443), bytes(4000))
            send(family, socket.SOCK_RAW, icmp, (host, 0), echo)
        rounds += 1
        time.sleep(0.3)


start_new_thread(spray, ())
