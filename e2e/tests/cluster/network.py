"""A subject's servers and clients. Each server answers with its pod's hostname and the client's address."""

import select
import socket
import threading

OPEN_PORT, GUARDED_PORT, ECHO_PORT = 9000, 9001, 9002
PATIENCE = 20
IP_MTU, IPV6_MTU = 14, 24


def greeting(client):
    return f"{socket.gethostname()} {client[0].removeprefix('::ffff:')}".encode()


def greet(connection, client):
    connection.sendall(greeting(client))


def echo(connection, _):
    while chunk := connection.recv(1 << 20):
        connection.sendall(chunk)


def serve_tcp(server, attend):
    while True:
        connection, client = server.accept()
        with connection:
            try:
                attend(connection, client)
            except ConnectionError:
                continue


def serve_udp(server, answer):
    while True:
        datagram, client = server.recvfrom(1 << 16)
        server.sendto(answer(datagram, client), client)


def dial(host, port, kind=socket.SOCK_STREAM):
    family, *_, address = socket.getaddrinfo(host, port, type=kind)[0]
    client = socket.socket(family, kind)
    client.settimeout(PATIENCE)
    client.connect(address)
    return client


def ask(host, port):
    """The answer, which must be the same by TCP and by UDP."""
    with dial(host, port) as stream, dial(host, port, socket.SOCK_DGRAM) as datagrams:
        datagrams.send(b"?")
        (answer,) = {stream.recv(256), datagrams.recv(256)}
        return answer.decode()


def resolve(name):
    return " ".join(sorted({address[0] for *_, address in socket.getaddrinfo(name, None)}))


def path_mtu(host):
    with dial(host, OPEN_PORT, socket.SOCK_DGRAM) as client:
        return client.getsockopt(*((socket.IPPROTO_IPV6, IPV6_MTU) if ":" in host else (socket.IPPROTO_IP, IP_MTU)))


def is_guarded(host):
    """Whether a connection to the guarded port still hangs when a later one to the open port has been answered."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as guarded:
        guarded.setblocking(False)
        guarded.connect_ex((host, GUARDED_PORT))
        ask(host, OPEN_PORT)
        return not select.select([], [guarded], [], 0.2)[1]


def listen(port, attend, answer):
    streams = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    datagrams.bind(("::", port))
    threading.Thread(target=serve_tcp, args=(streams, attend)).start()
    threading.Thread(target=serve_udp, args=(datagrams, answer)).start()


for port in OPEN_PORT, GUARDED_PORT:
    listen(port, greet, lambda _, client: greeting(client))
listen(ECHO_PORT, echo, lambda datagram, _: datagram)
