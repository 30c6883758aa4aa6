"""Answers HTTP probes until /tmp/dead exists, and gRPC health checks until /tmp/busy does."""

import _thread
import os
import signal
import socket

DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, ACK, END_HEADERS = 1, 1, 4


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream + payload


def header(name, value):
    return bytes([0, len(name)]) + name + bytes([len(value)]) + value


def grpc(peer, request):
    request.read(len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
    peer.sendall(frame(SETTINGS, 0, bytes(4)))
    while head := request.read(9):
        request.read(int.from_bytes(head[:3]))
        kind, flags, stream = head[3], head[4], head[5:]
        if kind == SETTINGS and not flags & ACK:
            peer.sendall(frame(SETTINGS, ACK, stream))
        if kind == DATA and flags & END_STREAM:
            status = 2 if os.path.exists("/tmp/busy") else 1
            start = header(b":status", b"200") + header(b"content-type", b"application/grpc")
            peer.sendall(
                frame(HEADERS, END_HEADERS, stream, start)
                + frame(DATA, 0, stream, bytes([0, 0, 0, 0, 2, 8, status]))
                + frame(HEADERS, END_HEADERS | END_STREAM, stream, header(b"grpc-status", b"0"))
            )


def http(peer, request):
    while request.readline().strip():
        pass
    peer.sendall(b"HTTP/1.0 %d Status\r\n\r\n" % (500 if os.path.exists("/tmp/dead") else 200))


def answer(peer, protocol):
    try:
        with peer, peer.makefile("rb") as request:
            protocol(peer, request)
    except ConnectionError:
        pass


def serve(port, protocol):
    server = socket.create_server(("", port))
    while True:
        _thread.start_new_thread(answer, (server.accept()[0], protocol))


signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
_thread.start_new_thread(serve, (9090, grpc))
serve(8080, http)
