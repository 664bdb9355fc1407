import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import redis.asyncio

from governor.errors import ProtocolError, StoreError
from governor.stores import open_store
from tests.conformance.stores.samples import run


def test_the_default_file_is_made_at_first_use_where_the_store_was_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STORE", "")
    store = open_store(None)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    store.write([run()])
    assert str(store) == f"sqlite:///{tmp_path}/.governor/governor.db"
    assert (tmp_path / ".governor/.gitignore").read_text() == "*\n"


def test_the_environment_names_the_store_unless_the_caller_does(monkeypatch):
    monkeypatch.setenv("GOVERNOR_STORE", " memory://\r\n")
    assert str(open_store(None)) == "memory://"
    assert str(open_store("sqlite:////a.db")) == "sqlite:////a.db"
    monkeypatch.setenv("GOVERNOR_STORE", "runs.db")
    with pytest.raises(ProtocolError, match=r"GOVERNOR_STORE.*sqlite:///"):
        open_store(None)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("sqlite:///a/b.db", "a/b.db"),
        ("SQLite:///~/b.db", "home/b.db"),
        ("sqlite:///é ?#%41.db", "é ?#%41.db"),
    ],
)
def test_a_sqlite_url_holds_a_path_as_typed(url, path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    open_store(url).write([run()])
    assert open_store(f"sqlite:///{tmp_path / path}", create=False).summary("r") == run().summary
    assert not list(tmp_path.rglob(".gitignore"))


@pytest.mark.parametrize("url", [None, "sqlite:///a/b.db"])
def test_without_create_a_missing_file_stays_missing(url):
    with pytest.raises(StoreError, match="There is no store at"):
        open_store(url, create=False).summaries(1)
    assert list(Path().iterdir()) == []


def test_memory_is_private_and_never_blocks():
    first, second = open_store("memory://"), open_store("memory://")
    first.write([run()])
    assert second.summary("r") is None
    assert (first.blocking, open_store(None).blocking, open_store("redis://host").blocking) == (
        False,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("redis://:hunter2@host", "redis://host"),
        ("redis://me:hunter2@2@[::1]:7000/3/", "redis://[::1]:7000/3/"),
        ("rediss://host/0?password=hunter2&socket_timeout=9", "rediss://host/0"),
        ("redis+sentinel://:hunter2@a:1,b/main/2?sentinel_password=hunter2", "redis+sentinel://a:1,b/main/2"),
        ("redis+cluster://:hunter2@a:1,b:2?ssl=true", "redis+cluster://a:1,b:2"),
    ],
)
def test_a_redis_url_is_named_without_its_password(url, name):
    assert str(open_store(url)) == name


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ("", "sqlite:///"),
        ("runs.db", "sqlite:///"),
        ("postgres://me:hunter2@host/db", "redis://"),
        ("me:hunter2@host:6379", "redis://"),
        ("memory://name", "memory://"),
        ("sqlite://runs.db", "four slashes"),
        ("sqlite:///", "four slashes"),
        ("sqlite:///:memory:", "memory://"),
        ("sqlite:///~no-such-user/a.db", "whole path"),
        ("redis://", "host"),
        ("redis://me:hunter2", "host"),
        ("redis://hunter2@host", ":password@host"),
        ("redis://host:70000", "port"),
        ("redis://host/zero", "/db"),
        ("redis://a,b", "host"),
        ("redis://me:1/hunter2@host", "percent-encoded"),
        ("redis://me:1?hunter2@host", "percent-encoded"),
        ("redis://me:1#hunter2@host", "percent-encoded"),
        ("redis://:hunter2@host?sockt_timeout=1", "sockt_timeout"),
        ("redis://:hunter2@host?socket_timeout=soon", "socket_timeout"),
        ("redis://host?ssl_ca_certs=ca.pem", "rediss://"),
        ("redis+sentinel://:hunter2@host:26379", "/service"),
        ("redis+cluster://host:7000/1", "redis\\+cluster://"),
        (redis.asyncio.Redis(password="hunter2"), "asyncio"),
        (Path("runs.db"), "sqlite:///"),
        (42, "redis-py client"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_an_invalid_store_is_refused_immediately_with_a_hint(given, hint):
    with pytest.raises(ProtocolError, match=hint) as caught:
        open_store(given)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_redis_is_imported_only_when_it_is_used():
    code = "import sys, governor.stores as s; s.open_store().summaries(1); print('redis' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
