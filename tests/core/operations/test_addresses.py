"""Pure functions: nothing here opens a socket."""

from ipaddress import ip_network

import pytest
from httpx import URL

from governor.operations.builtin.http.get import may_forward_headers
from governor.operations.builtin.http.ssrf import classify_address, is_allowed

KINDS = {
    "public": "8.8.8.8 172.15.255.255 172.32.0.0 100.63.255.255 100.128.0.0 223.255.255.255 2606:4700::1111 "
    "::ffff:8.8.8.8 64:ff9b::808:808 2002:808:808::1",
    "loopback": "127.0.0.1 127.255.0.3 ::1 ::ffff:127.0.0.1 ::ffff:7f00:1 64:ff9b::7f00:1 2002:7f00:1::",
    "private": "10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.0 100.127.255.255 fd12::1 "
    "::ffff:10.0.0.1 64:ff9b::a00:1 2002:c0a8:101::1",
    "link-local": "169.254.170.2 fe80::1 fe80::1%eth0",
    "metadata": "169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 100.100.100.200 168.63.129.16 "
    "fd00:ec2::254",
    "reserved": "0.0.0.0 0.1.2.3 192.0.0.192 192.0.2.1 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: "
    "::127.0.0.1 ::ffff:0:7f00:1 64:ff9b:1::1 100::1 2001::1 2001:db8::1 fec0::1 ff02::1",
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_address_has_its_kind_and_only_some_are_permitted(kind):
    for address in KINDS[kind].split():
        assert classify_address(address) == kind, address
        assert is_allowed(address, False) == (kind == "public")
        assert is_allowed(address, True) == (kind in ("public", "private", "loopback"))


def test_a_named_network_allows_itself_alone():
    networks = [ip_network("10.1.0.0/16"), ip_network("169.254.7.7")]
    tried = ["10.1.2.3", "::ffff:10.1.2.3", "169.254.7.7", "8.8.8.8", "10.2.0.1", "127.0.0.1", "fd12::1"]
    assert [address for address in tried if is_allowed(address, networks)] == tried[:4]


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("https://a.example/x", "https://A.example:443/y", True),
        ("http://a.example", "https://a.example", True),
        ("https://a.example", "http://a.example", False),
        ("https://a.example", "https://b.a.example", False),
        ("https://a.example", "https://a.example:8443", False),
        ("http://a.example:81", "https://a.example:81", False),
    ],
)
def test_headers_stay_with_their_origin(old, new, kept):
    assert may_forward_headers(URL(old), URL(new)) == kept
