"""Where a Redis is, from a URL or from the user's own client. No error here quotes a URL."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

from redis import Redis, RedisCluster, Sentinel
from redis.backoff import ConstantBackoff, NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url, to_bool
from redis.retry import Retry

_URL = re.compile(r"(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@]+)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#@]*))?")
_HOST = re.compile(r"(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])(?::(?P<port>[0-9]{1,5}))?")
_FORMS = {
    "redis": "redis://[user:password@]host[:port][/db]",
    "rediss": "rediss://[user:password@]host[:port][/db]",
    "redis+sentinel": "redis+sentinel://[user:password@]host:port[,host:port]/service[/db]",
    "redis+cluster": "redis+cluster://[user:password@]host:port[,host:port]",
}
_SENTINEL_LOGIN = {"sentinel_username": "username", "sentinel_password": "password"}
_DEFAULTS = {
    "socket_connect_timeout": 1.0,
    "socket_timeout": 2.0,
    # redis-py's own 100 would refuse the calls of any further thread.
    "max_connections": 2**31,
}


@dataclass(frozen=True)
class Address:
    name: str
    connect: Callable[[], Redis | RedisCluster] = field(repr=False)
    secrets: list[str] = field(repr=False)
    owned: bool = True
    """Whether the client is ours to close."""


def of_client(client: object) -> Address | None:
    if isinstance(client, RedisCluster):
        options = client.get_connection_kwargs()  # type: ignore[no-untyped-call]
        name = "redis+cluster://" + ",".join(sorted(client.nodes_manager.nodes_cache))
    elif isinstance(client, Redis):
        options = client.get_connection_kwargs()
        if service := getattr(client.connection_pool, "service_name", None):
            name = f"Redis behind Sentinel, service {service}"
        else:
            place = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
            name = f"redis://{place}/{options.get('db', 0)}"
    elif any(kind.__module__.startswith("redis.asyncio") for kind in type(client).__mro__):
        raise ValueError("it is an asyncio client. Give a redis.Redis or a URL: both serve async agents too.")
    else:
        return None
    return Address(name, lambda: client, _secrets(options), owned=False)


def of_url(scheme: str, rest: str) -> Address:
    malformed = ValueError(
        f"write it as {_FORMS[scheme]}. Any of / ? # % in a password must be percent-encoded."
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
    options = _options(scheme, url["login"] or "", url["query"] or "")
    path = [unquote(part) for part in (url["path"] or "").split("/") if part]
    service = path.pop(0) if path and scheme == "redis+sentinel" else ""
    if path and re.fullmatch("[0-9]+", path[0]):
        options["db"] = int(path.pop(0))
    if path:
        raise malformed

    name, secrets = f"{scheme}://{url['hosts']}{url['path'] or ''}", _secrets(options)
    # Every request is safe to send twice, so one more try covers a lost reply or a dropped connection.
    retry = Retry(ConstantBackoff(0.05), 1)
    if scheme == "redis+sentinel" and service:
        return Address(name, lambda: _master(hosts, service, options, retry), secrets)
    if scheme == "redis+cluster" and not options.pop("db", 0):
        return Address(name, lambda: _cluster(hosts, options, retry), secrets)
    if scheme in ("redis", "rediss") and len(hosts) == 1:
        return Address(name, lambda: Redis(*hosts[0], retry=retry, **options), secrets)
    raise malformed


def _options(scheme: str, login: str, query: str) -> dict[str, Any]:
    known = set(inspect.signature(Redis.__init__).parameters) - {"self", "host", "port", "retry"}
    if scheme == "redis+sentinel":
        known |= _SENTINEL_LOGIN.keys()
    for option, _ in parse_qsl(query, keep_blank_values=True):
        if option not in known:
            raise ValueError(f"redis-py has no option {option!r}. Remove it from the URL.")
    options = _DEFAULTS | parse_url(f"redis://?{query}")  # type: ignore[no-untyped-call]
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


def _secrets(options: dict[str, Any]) -> list[str]:
    return [
        value
        for option, value in options.items()
        if "password" in option and value and isinstance(value, str)
    ]


def _master(hosts: list[tuple[str, int]], service: str, options: dict[str, Any], retry: Retry) -> Redis:
    for_master = {option: value for option, value in options.items() if option not in _SENTINEL_LOGIN}
    for_sentinels = {
        option: value for option, value in options.items() if option.startswith(("socket_", "ssl"))
    }
    for_sentinels |= {name: options.get(option) for option, name in _SENTINEL_LOGIN.items()}
    # A sentinel that is silent is passed over at once for the next.
    for_sentinels |= {
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": options["socket_connect_timeout"],
        "max_connections": options["max_connections"],
    }
    master: Redis = Sentinel(hosts, sentinel_kwargs=for_sentinels).master_for(
        service, retry=retry, **for_master
    )
    return master


def _cluster(hosts: list[tuple[str, int]], options: dict[str, Any], retry: Retry) -> RedisCluster:
    nodes = [ClusterNode(*host) for host in hosts]  # type: ignore[no-untyped-call]
    return RedisCluster(startup_nodes=nodes, retry=retry, **options)
