"""32 threads write numbered blocks past the page cache. On SIGUSR1, checks every acknowledged one."""

import mmap
import os
import signal
import threading

DEPTH, SLOTS, BLOCK = 32, 8, 4096
fd = os.open("/blocks", os.O_CREAT | os.O_RDWR | os.O_DIRECT)
with mmap.mmap(-1, DEPTH * SLOTS * BLOCK) as zeros:
    os.pwrite(fd, zeros, 0)
acknowledged = [0] * (DEPTH * SLOTS)
locks = [threading.Lock() for _ in range(DEPTH)]


def content(number):
    return number.to_bytes(8, "little") * (BLOCK // 8)


def write(thread):
    buffer = mmap.mmap(-1, BLOCK)
    for turn in range(1, 10**9):
        block, number = thread * SLOTS + turn % SLOTS, turn * DEPTH + thread
        with locks[thread]:
            buffer[:] = content(number)
            os.pwrite(fd, buffer, block * BLOCK)
            acknowledged[block] = number
        with gate:
            pass


gate = threading.Lock()
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
threading.stack_size(128 << 10)
with gate:
    for thread in range(DEPTH):
        threading.Thread(target=write, args=(thread,)).start()
print("ready")
disk = mmap.mmap(-1, DEPTH * SLOTS * BLOCK)
while True:
    signal.sigwait({signal.SIGUSR1})
    with gate:
        for lock in locks:
            lock.acquire()
        os.preadv(fd, [disk], 0)
        wrong = sum(disk[i * BLOCK : (i + 1) * BLOCK] != content(n) for i, n in enumerate(acknowledged))
        print(wrong, max(acknowledged))
        for lock in locks:
            lock.release()
