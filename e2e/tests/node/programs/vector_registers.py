"""One CPU holds a pattern in an AVX register and never enters the kernel; the other only sleeps.

On SIGUSR1, says whether both still advance and the pattern is whole.
"""

import ctypes
import mmap
import os
import signal
import threading
import time

PATTERN = bytes(range(1, 33))
# vmovdqu ymm7, [rdi]; again: vmovdqu [rsi], ymm7; inc qword [rdx]; jmp again
SPIN = bytes.fromhex("c5fe6f3f c5fe7f3e 48ff02 ebf7")

code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(SPIN)
spin = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
held, spins = ctypes.create_string_buffer(32), ctypes.c_uint64()


def hold():
    os.sched_setaffinity(0, {1})
    spin(PATTERN, held, ctypes.byref(spins))


signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
threading.Thread(target=hold).start()
os.sched_setaffinity(0, {0})
print("ready")
while True:
    time.sleep(0.1)
    if signal.sigtimedwait({signal.SIGUSR1}, 0):
        before = spins.value
        while spins.value < before + 2:
            time.sleep(0.1)
        print("whole" if held.raw == PATTERN else held.raw.hex())
