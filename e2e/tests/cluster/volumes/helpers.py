"""What the tests of volumes have their subjects do."""

import ctypes
import errno
import mmap
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)


def read(path):
    with open(path) as file:
        return file.read().strip()


def write(path, text, mode="w"):
    with open(path, mode) as file:
        file.write(text)


def outcome(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"


def access(path):
    status = os.stat(path)
    return f"{status.st_uid}:{status.st_gid} {status.st_mode & 0o7777:o}"


def mount(source, target, kind, flags):
    if libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None):
        raise OSError(ctypes.get_errno(), target)


def write_by_mapping(path):
    """Gives the file's size afterwards, and what another process reads."""
    with open(path, "a+b") as file:
        file.write(b"." * 1024)
        file.flush()
        with mmap.mmap(file.fileno(), 1024) as mapping:
            mapping[:6] = b"mapped"
            mapping.flush()
    return os.path.getsize(path), os.spawnlp(os.P_WAIT, "grep", "grep", "-q", "^mapped", path)


def count_in_sqlite(path):
    """Writes through one connection, which shuts another out, and then reads through that one."""
    import sqlite3

    writer, reader = (sqlite3.connect(path, timeout=0, isolation_level=None) for _ in range(2))
    writer.executescript("pragma journal_mode=wal; create table t(n); begin immediate")
    writer.executemany("insert into t values (?)", [(n,) for n in range(1000)])
    try:
        reader.execute("begin immediate")
    except sqlite3.OperationalError:
        writer.execute("commit")
    return reader.execute("select count(*) from t").fetchone() + reader.execute("pragma integrity_check").fetchone()


def watch(directory):
    moved_to, deleted = 0x80, 0x200
    watcher = libc.inotify_init1(os.O_NONBLOCK)
    libc.inotify_add_watch(watcher, directory.encode(), moved_to | deleted)
    return watcher


def names_heard(watcher):
    events, names = os.read(watcher, 65536), []
    while events:
        end = 16 + struct.unpack_from("I", events, 12)[0]
        names.append(events[16:end].rstrip(b"\0").decode())
        events = events[end:]
    return names
