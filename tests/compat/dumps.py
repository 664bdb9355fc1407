"""Saves stores as text in `data/`, and loads them as if they had just been written."""

import json
import sqlite3
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import redis
from langgraph.checkpoint.sqlite import SqliteSaver

from tests.compat.app import BROKEN, CALLS, App
from tests.compat.snapshots import DATA


def save_sqlite(path, name):
    with closing(sqlite3.connect(path)) as database:
        pragmas = [
            f"PRAGMA {pragma} = {database.execute(f'PRAGMA {pragma}').fetchone()[0]};"
            for pragma in ("application_id", "user_version")
        ]
        _write(name, "--", [*pragmas, *database.iterdump()])


def load_sqlite(name, path):
    text, age = _read(name)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(text)
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'spaces'").fetchone():
            database.execute("UPDATE spaces SET expires_at = expires_at + ?", [age])
            database.commit()
        database.execute("PRAGMA journal_mode = WAL")


def save_redis(url, name):
    """Writes one key on each line: its name, type, milliseconds to live and value. Latin-1 keeps every byte."""
    with redis.Redis.from_url(url, decode_responses=True, encoding="latin-1") as client:
        readers = {
            "string": client.get,
            "hash": client.hgetall,
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        kinds = {key: client.type(key) for key in sorted(client.keys())}
        keys = [[key, kind, client.pttl(key), readers[kind](key)] for key, kind in kinds.items()]
    _write(name, "#", [json.dumps(key, separators=(",", ":")) for key in keys])


def load_redis(name, url):
    text, _ = _read(name)
    with redis.Redis.from_url(url, encoding="latin-1") as client, client.pipeline() as commands:
        for key, kind, milliseconds, value in map(json.loads, text.splitlines()):
            if kind == "string":
                commands.set(key, value)
            elif kind == "hash":
                commands.hset(key, mapping=value)
            else:
                commands.zadd(key, value)
            if milliseconds > 0:
                commands.pexpire(key, milliseconds)
        commands.execute()


def _write(name, comment, lines):
    (DATA / name).parent.mkdir(exist_ok=True)
    (DATA / name).write_text("\n".join([f"{comment} written at {time.time():.0f}", *lines, ""]), "utf-8")


def _read(name):
    """The dump, with its monthly window moved to this month, and its age in seconds."""
    header, _, text = (DATA / name).read_text("utf-8").partition("\n")
    written_at, now = int(header.split()[-1]), time.time()
    return text.replace(str(_month_end(written_at)), str(_month_end(now))), now - written_at


def _month_end(moment):
    start = datetime.fromtimestamp(moment, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return int((start + timedelta(days=31)).replace(day=1).timestamp())


@contextmanager
def open_app(store, checkpoints):
    CALLS.clear()
    BROKEN.clear()
    with SqliteSaver.from_conn_string(str(checkpoints)) as saver, closing(App(store, saver)) as app:
        yield app


def open_released_app(folder, redis_url=None):
    """The application on a new copy of the released store: the Redis one if there is a URL, else SQLite."""
    kind = "redis" if redis_url else "sqlite"
    load_sqlite(f"{kind}/checkpoints.sql", folder / "checkpoints.db")
    if redis_url:
        load_redis("redis/store.jsonl", redis_url)
    else:
        load_sqlite("sqlite/store.sql", folder / "governor.db")
    return open_app(redis_url or f"sqlite:///{folder}/governor.db", folder / "checkpoints.db")
