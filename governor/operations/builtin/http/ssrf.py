"""What kind of place an IP address is. The table is here because `is_global` differs between Pythons."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Network = IPv4Network | IPv6Network

_KINDS = {  # The first that fits counts.
    "metadata": "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::/32 fd20:ce::254",
    "loopback": "127.0.0.0/8 ::1",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
    "link-local": "169.254.0.0/16 fe80::/10",
    "reserved": "0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 "
    "203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 3fff::/20",
    "public": "0.0.0.0/0 2000::/3",
}
_TABLE = [(ip_network(network), kind) for kind, networks in _KINDS.items() for network in networks.split()]
_NAT64 = IPv6Network("64:ff9b::/96")


def kind_of(address: str) -> str:
    """`public`, `private`, `loopback`, `link-local`, `metadata` (a cloud's credentials) or `reserved`."""
    reached = _reached(address)
    return next((kind for network, kind in _TABLE if reached in network), "reserved")


def permitted(address: str, allow_private: bool | Sequence[Network]) -> bool:
    """`True` allows this machine and private networks. Any other kind must be named by its network."""
    kind = kind_of(address)
    if isinstance(allow_private, bool):
        return kind == "public" or (allow_private and kind in ("loopback", "private"))
    return kind == "public" or any(_reached(address) in network for network in allow_private)


def _reached(address: str) -> IPv4Address | IPv6Address:
    """An IPv6 address that only carries an IPv4 one is that one."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv4Address):
        return parsed
    if parsed in _NAT64:
        return IPv4Address(parsed.packed[-4:])
    return parsed.ipv4_mapped or parsed.sixtofour or parsed
