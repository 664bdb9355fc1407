"""Turns a Redis URL, or the user's own client, into a connection. No error here quotes a URL."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

from redis import Redis, RedisCluster, Sentinel
from redis.backoff import ConstantBackoff, NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url, to_bool
from redis.retry import Retry

from governor.stores.redis.connection import RedisConnection

_URL = re.compile(r"(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@]+)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#@]*))?")
_HOST = re.compile(r"(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])(?::(?P<port>[0-9]{1,5}))?")
_URL_FORMATS = {
    "redis": "redis://[user:password@]host[:port][/db]",
    "rediss": "rediss://[user:password@]host[:port][/db]",
    "redis+sentinel": "redis+sentinel://[user:password@]host:port[,host:port]/service[/db]",
    "redis+cluster": "redis+cluster://[user:password@]host:port[,host:port]",
}
_SENTINEL_LOGIN = {"sentinel_username": "username", "sentinel_password": "password"}
_DEFAULT_OPTIONS = {
    "socket_connect_timeout": 1.0,
    "socket_timeout": 2.0,
    # With redis-py's default of 100, calls from any further thread would fail.
    "max_connections": 2**31,
}


def connection_from_client(client: object, *, create: bool) -> RedisConnection | None:
    """Returns None if it is not a redis-py client."""
    if isinstance(client, RedisCluster):
        options = client.get_connection_kwargs()  # type: ignore[no-untyped-call]
        name = "redis+cluster://" + ",".join(sorted(client.nodes_manager.nodes_cache))
    elif isinstance(client, Redis):
        options = client.get_connection_kwargs()
        if service := getattr(client.connection_pool, "service_name", None):
            name = f"Redis behind Sentinel, service {service}"
        else:
            host_port = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
            name = f"redis://{options.get('path') or host_port}/{options.get('db', 0)}"
    elif any(kind.__module__.startswith("redis.asyncio") for kind in type(client).__mro__):
        raise ValueError("it is an asyncio client. Pass a redis.Redis or a URL: both work for async agents.")
    else:
        return None
    return RedisConnection(name, lambda: client, options, create=create, owned=False)


def connection_from_url(scheme: str, rest: str, *, create: bool) -> RedisConnection:
    malformed = ValueError(
        f"write it as {_URL_FORMATS[scheme]}. Any of / ? # % in a password must be percent-encoded."
    )
    url = _URL.fullmatch(rest)
    if not url:
        raise malformed
    hosts = []
    for text in url["hosts"].split(","):
        host = _HOST.fullmatch(text)
        if not host or int(host["port"] or 0) > 65535:
            raise malformed
        default_port = 26379 if scheme == "redis+sentinel" else 6379
        hosts.append((host["name"] or host["ipv6"], int(host["port"] or default_port)))
    options = _parse_options(scheme, url["login"] or "", url["query"] or "")
    path = [unquote(part) for part in (url["path"] or "").split("/") if part]
    service = path.pop(0) if path and scheme == "redis+sentinel" else ""
    if path and re.fullmatch("[0-9]+", path[0]):
        options["db"] = int(path.pop(0))
    if path:
        raise malformed

    # Every request is idempotent, so one retry covers a lost reply or a dropped connection.
    options["retry"] = Retry(ConstantBackoff(0.05), 1)
    connect: Callable[[], Redis | RedisCluster]
    if scheme == "redis+sentinel" and service:
        connect = partial(_connect_sentinel, hosts, service, options)
    elif scheme == "redis+cluster" and not options.pop("db", 0):
        connect = partial(_connect_cluster, hosts, options)
    elif scheme in ("redis", "rediss") and len(hosts) == 1:
        connect = partial(Redis, *hosts[0], **options)
    else:
        raise malformed
    name = f"{scheme}://{url['hosts']}{url['path'] or ''}"
    return RedisConnection(name, connect, options, create=create, owned=True)


def _parse_options(scheme: str, login: str, query: str) -> dict[str, Any]:
    known = set(inspect.signature(Redis.__init__).parameters) - {"self", "host", "port", "retry"}
    if scheme == "redis+sentinel":
        known |= _SENTINEL_LOGIN.keys()
    for option, _ in parse_qsl(query, keep_blank_values=True):
        if option not in known:
            raise ValueError(f"redis-py has no option {option!r}. Remove it from the URL.")
    options = _DEFAULT_OPTIONS | parse_url(f"redis://?{query}")  # type: ignore[no-untyped-call]
    username, _, password = login.removesuffix("@").partition(":")
    if username and not password:
        raise ValueError("it has a user and no password. A password alone is written :password@host.")
    if password:
        options |= {"username": unquote(username) or None, "password": unquote(password)}
    if to_bool(options.pop("ssl", None)) or scheme == "rediss":  # type: ignore[no-untyped-call]
        options["ssl"] = True
    elif any(option.startswith("ssl_") for option in options):
        raise ValueError("it has ssl_ options but no TLS. Use rediss://, or add ssl=true.")
    return dict(options)


def _connect_sentinel(hosts: list[tuple[str, int]], service: str, options: dict[str, Any]) -> Redis:
    for_master = {option: value for option, value in options.items() if option not in _SENTINEL_LOGIN}
    for_sentinels = {
        **{option: value for option, value in options.items() if option.startswith(("socket_", "ssl"))},
        **{name: options.get(option) for option, name in _SENTINEL_LOGIN.items()},
        "retry": Retry(NoBackoff(), 0),  # If a sentinel does not answer, move to the next.
        "socket_timeout": options["socket_connect_timeout"],
        "max_connections": options["max_connections"],
    }
    sentinel = Sentinel(hosts, sentinel_kwargs=for_sentinels)
    master: Redis = sentinel.master_for(service, **for_master)
    return master


def _connect_cluster(hosts: list[tuple[str, int]], options: dict[str, Any]) -> RedisCluster:
    nodes = [ClusterNode(*host) for host in hosts]  # type: ignore[no-untyped-call]
    return RedisCluster(startup_nodes=nodes, **options)
