"""Holds 32 MiB. On SIGUSR1, prints their checksum and whether they lie above 4 GiB."""

import mmap
import os
import signal
import zlib

memory = mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_HUGEPAGE)
memory.write(os.urandom(1 << 20) * 32)
with open("/proc/zoneinfo") as zones:
    normal = zones.read().split("zone   Normal")[1]
anonymous = int(normal.split("nr_zone_inactive_anon")[1].split()[0])
anonymous += int(normal.split("nr_zone_active_anon")[1].split()[0])
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
print("ready")
while signal.sigwait({signal.SIGUSR1}):
    print(zlib.crc32(memory), "high" if anonymous * 4096 >= len(memory) else "low")
