"""Holds 256 MiB of computed state, and tells whoever connects what has become of it.

A caller sends one line. A word in it changes the state, and an empty line only asks.
"""

import os
import socket
import zlib

MIB = 1 << 20
PORT = 7000


def scramble(block: bytes, key: int) -> bytes:
    return block.translate(bytes((byte * 167 + key) % 256 for byte in range(256)))


def main() -> None:
    # The seed is random, so a pod that started afresh could not have the same state.
    blocks = [os.urandom(MIB)]
    for key in range(255):
        blocks.append(scramble(blocks[-1], key))
    history: list[str] = []
    server = socket.create_server(("", PORT))
    print("computed")
    while True:
        with server.accept()[0] as caller, caller.makefile("rw") as stream:
            if word := stream.readline().strip():
                history.append(word)
                key = zlib.crc32(word.encode())
                blocks[key % len(blocks)] = scramble(blocks[key % len(blocks)], key)
            checksum = 0
            for block in blocks:
                checksum = zlib.crc32(block, checksum)
            print(socket.gethostname(), f"{checksum:08x}", *history, file=stream)


main()
