"""Classifies IP addresses to prevent SSRF. It has its own table, since `is_global` differs between Pythons."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Network = IPv4Network | IPv6Network

_NETWORKS_BY_KIND = {  # The first match wins.
    "metadata": "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::/32 fd20:ce::254",
    "loopback": "127.0.0.0/8 ::1",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
    "link-local": "169.254.0.0/16 fe80::/10",
    "reserved": "0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 "
    "203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 3fff::/20",
    "public": "0.0.0.0/0 2000::/3",
}
_NETWORKS = [(ip_network(cidr), kind) for kind, cidrs in _NETWORKS_BY_KIND.items() for cidr in cidrs.split()]
_NAT64 = IPv6Network("64:ff9b::/96")


def classify_address(address: str) -> str:
    """`public`, `private`, `loopback`, `link-local`, `metadata` (a cloud's credentials) or `reserved`."""
    effective = _effective_address(address)
    return next((kind for network, kind in _NETWORKS if effective in network), "reserved")


def is_allowed(address: str, allow_private: bool | Sequence[Network]) -> bool:
    """`True` allows this machine and private networks. Any other kind must be named by its network."""
    kind = classify_address(address)
    if isinstance(allow_private, bool):
        return kind == "public" or (allow_private and kind in ("loopback", "private"))
    return kind == "public" or any(_effective_address(address) in network for network in allow_private)


def _effective_address(address: str) -> IPv4Address | IPv6Address:
    """Parse an address. For an IPv6 address that embeds an IPv4 one, returns the IPv4 address."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv4Address):
        return parsed
    if parsed in _NAT64:
        return IPv4Address(parsed.packed[-4:])
    return parsed.ipv4_mapped or parsed.sixtofour or parsed
