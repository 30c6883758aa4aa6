"""Draws random bytes without a break. Once cloned, prints the first values drawn after the notice."""

import os
import signal

notice = os.open("/run/tiffin/generation", os.O_RDONLY)
generation = os.pread(notice, 32, 0)
signal.signal(signal.SIGUSR1, lambda *_: print("never cloned"))
print("ready")
while os.pread(notice, 32, 0) == generation:
    os.getrandom(16)
print(*(os.getrandom(16).hex() for _ in range(4)))
signal.pause()
