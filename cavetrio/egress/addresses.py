"""Hosts as clients write them, the classes of address, and the made-up addresses that workers see."""

from __future__ import annotations

from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Literal

from ..policy.language.hosts import parse_authority
from .refusal import Refusal

STAND_INS = IPv4Network("198.18.0.0/15")  # set aside for benchmarks, so no real host is hidden
PROXY_ADDRESS = ("198.18.0.1", 3128)

AddressClass = Literal["public", "private", "loopback", "link-local", "metadata", "reserved"]

# Spelt out, because what `ipaddress` calls global differs between Python releases. The first match wins.
_RANGES: dict[AddressClass, str] = {
    "metadata": "169.254.169.254 169.254.170.0/24 100.100.100.200 168.63.129.16 192.0.0.192"
    " fd00:ec2::/32 fd20:ce::254",
    "link-local": "169.254.0.0/16 fe80::/10",
    "loopback": "127.0.0.0/8 ::1",
    "private": "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 198.18.0.0/15 fc00::/7 fec0::/10",
    "reserved": "0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.51.100.0/24 203.0.113.0/24"
    " 224.0.0.0/3 2001::/23 2001:db8::/32 3fff::/20",
    "public": "0.0.0.0/0 2000::/3",
}
_NETWORKS = [(ip_network(text), kind) for kind, ranges in _RANGES.items() for text in ranges.split()]
_NAT64 = IPv6Network("64:ff9b::/96")


@lru_cache(maxsize=256)
def read_authority(text: str, default_port: int) -> tuple[str, int]:
    try:
        return parse_authority(text, default_port)
    except ValueError:
        raise Refusal(400, "the request's host is not a valid HOST or HOST:PORT") from None


@lru_cache(maxsize=256)
def classify(text: str) -> AddressClass:
    """The class of an address, or of the IPv4 address that it carries."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return next((kind for network, kind in _NETWORKS if address in network), "reserved")
