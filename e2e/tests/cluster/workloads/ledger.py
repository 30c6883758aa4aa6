"""Two processes count in one SQLite database, which takes shared mappings and file locks."""

import os
import sqlite3


def connect():
    return sqlite3.connect("ledger.db", timeout=120, isolation_level=None)


database = connect()
(mode,) = database.execute("pragma journal_mode = wal").fetchone()
database.execute("create table entries (number integer unique, writer integer)")
database.close()

child = os.fork()
database = connect()
for _ in range(50):
    database.execute("begin immediate")
    (count,) = database.execute("select count(*) from entries").fetchone()
    database.execute("insert into entries values (?, ?)", (count + 1, os.getpid()))
    database.execute("commit")
if child:
    os.wait()
    totals = database.execute("select count(distinct writer), max(number) from entries").fetchone()
    print(mode, *totals, *database.execute("pragma integrity_check").fetchone())
