"""Once cloned, prints the first wall time that it saw and how far the monotonic clock had jumped."""

import os
import time

name = os.uname().nodename
last = time.monotonic()
print("ready")
while True:
    before = time.monotonic()
    same = os.uname().nodename == name
    wall = time.time()
    if not same:
        break
    last = before
    time.sleep(0.05)
print(wall, time.monotonic() - last)
time.sleep(9999)
