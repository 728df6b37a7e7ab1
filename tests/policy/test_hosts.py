import socket
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cavetrio.policy.language.hosts import (
    Unbounded,
    allow_hint,
    canonical_host,
    check_method,
    check_path_pattern,
    covers,
    find_destinations,
    parse_destination,
    path_matches,
)
from cavetrio.policy.language.model import Destination

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("API.Example.com.", ("api.example.com", 443)),
        ("Bücher.example:80", ("xn--bcher-kva.example", 80)),
        ("faß.de", ("xn--fa-hia.de", 443)),
        ("my_db:5432", ("my_db", 5432)),
        ("*.Example.org:8443", ("*.example.org", 8443)),
        ("*.internal", ("*.internal", 443)),
        ("localhost:5432", ("127.0.0.1", 5432)),
        ("0x7f.1:1", ("127.0.0.1", 1)),
        ("2130706433", ("127.0.0.1", 443)),
        ("[0:0::1]:80", ("::1", 80)),
        ("2001:DB8::1", ("2001:db8::1", 443)),
        ("[::ffff:1.2.3.4]", ("1.2.3.4", 443)),
    ],
)
def test_destinations(text, expected):
    assert parse_destination(text) == expected
    assert parse_destination(allow_hint(*expected).split('"')[1]) == expected


@pytest.mark.parametrize("text", ["*", "*:443", "*.*", "0.0.0.0/0", "::/0", "0.0.0.0:80", "*.com", "*.co.uk"])
def test_unbounded(text):
    with pytest.raises(Unbounded):
        parse_destination(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("http://example.com/a", "'example.com:80'"),
        ("example.com/a", "paths"),
        ("10.0.0.0/8", "range"),
        ("example.com:0", "port"),
        ("example.com:*", "port"),
        ("example.com:", "port"),
        ("a*.example.com", "subdomains"),
        (".example.com", "subdomains"),
        ("*.1.2.3.4", "no subdomains"),
        ("010.0.0.1", "8.0.0.1"),
        ("5432", "four numbers"),
        ("1.2.3.256", "IPv4"),
        ("[fe80::1%eth0]:80", "interface"),
        ("a..b", "not a host"),
        ("u@a", "not a host"),
        ("", "not a host"),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(ValueError, match=words) as caught:
        parse_destination(text)
    assert not isinstance(caught.value, Unbounded)


@seeded
@given(st.text("aAxX019.:-[]ß\u3002\uff11\n", max_size=12))
def test_canonical_form_is_stable_and_no_name_hides_an_address(text):
    try:
        host = canonical_host(text)
    except ValueError:
        return
    assert canonical_host(host) == host
    with suppress(OSError):
        assert socket.inet_ntoa(socket.inet_aton(host)) == host


@seeded
@given(st.lists(st.integers(0, 255), min_size=1, max_size=4), st.sampled_from(["{}", "0{:o}", "0X{:x}"]))
def test_numeric_forms_agree_with_the_c_library(parts, style):
    text = ".".join(map(style.format, parts))
    assert canonical_host(text) == socket.inet_ntoa(socket.inet_aton(text))


def test_wildcard_takes_subdomains_on_its_port():
    entries = [Destination("*.a.org")]
    assert find_destinations(entries, "x.y.a.org", 443)
    for host, port in [("a.org", 443), ("xa.org", 443), ("x.a.org", 80), ("x.a.org.b.org", 443)]:
        assert not find_destinations(entries, host, port)


def test_methods_and_patterns():
    assert check_method("get") == "GET"
    assert check_path_pattern("/a%20b%2f/**") == "/a b%2F/*"
    for method in ["", "*", "GET POST"]:
        with pytest.raises(ValueError, match="method"):
            check_method(method)
    for pattern in ["v1/*", "/a?b", "/a/../b", "/a//b", "/%2a", "/a/**/b", "/a\\b"]:
        with pytest.raises(ValueError, match="'"):
            check_path_pattern(pattern)
    assert path_matches("/[a]", "/[a]")
    assert not path_matches("/[a]", "/a")


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ({"host": "*.a.org"}, {"host": "*.b.a.org"}),
        ({"host": "*.a.org"}, {"host": "b.a.org"}),
        ({"private": True}, {}),
        ({}, {"methods": ("GET",)}),
        ({"methods": ("GET",)}, {"methods": ()}),
        ({}, {"paths": ("/a",)}),
        ({"paths": ("/a/*",)}, {"paths": ("/a/*/b", "/a/c*")}),
    ],
)
def test_covers(wide, narrow):
    wide, narrow = (Destination(**{"host": "a.org"} | fields) for fields in (wide, narrow))
    assert covers(wide, narrow)
    assert not covers(narrow, wide)


patterns = st.text("a/*", max_size=4).map("/{}".format)


@settings(seeded, max_examples=150)
@given(patterns, patterns, st.text("ab/", max_size=3))
def test_what_is_covered_is_allowed_by_the_ceiling(wide, narrow, filling):
    path = narrow.replace("*", filling)
    if covers(Destination("a", paths=(wide,)), Destination("a", paths=(narrow,))):
        assert path_matches(wide, path) or not path_matches(narrow, path)
