"""Answers each signal with the microseconds by which the wall clock has yet to be slewed."""

import ctypes
import signal

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("ready")
while signal.sigwait([signal.SIGUSR1]):
    pending = (ctypes.c_long * 2)()
    ctypes.CDLL(None).adjtime(None, pending)
    print(pending[0] * 1_000_000 + pending[1])
