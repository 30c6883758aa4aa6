"""Prints all that a program can learn of the files under /tree, as JSON."""

import json
import os
import stat
import zlib


def describe(path):
    info = os.lstat(path)
    facts = {
        "mode": stat.filemode(info.st_mode),
        "owner": [info.st_uid, info.st_gid],
        "mtime": info.st_mtime_ns,
        "on_root_device": info.st_dev == os.stat("/").st_dev,
        "xattrs": {
            name: os.getxattr(path, name, follow_symlinks=False).hex()
            for name in os.listxattr(path, follow_symlinks=False)
        },
    }
    if stat.S_ISDIR(info.st_mode):
        facts["entries"] = sorted(os.listdir(path))
    elif stat.S_ISLNK(info.st_mode):
        facts["target"] = os.readlink(path)
    elif stat.S_ISREG(info.st_mode):
        with open(path, "rb") as file:
            facts["contents"] = [info.st_size, zlib.crc32(file.read())]
        facts["links"] = [info.st_nlink, [other for other in paths if os.path.samestat(info, os.lstat(other))]]
    else:
        facts["device"] = info.st_rdev
    return facts


paths = sorted(os.path.join(top, name) for top, folders, files in os.walk("/tree") for name in folders + files)
print(json.dumps({path.removeprefix("/tree/"): describe(path) for path in paths}))
