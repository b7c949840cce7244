"""A string format allows only what pydantic, or Python itself, parses."""

import calendar
import datetime
import fractions
import ipaddress
import json
import random
import re

import pydantic
import pytest
from grammars import accepts, start, walk

# The keyword `not` makes a schema go through our own rewriting.
ROUTES = pytest.mark.parametrize(
    "more", [{}, {"not": {"type": "null"}}], ids=["direct", "rewritten"]
)
TYPES = {
    "date": datetime.date,
    "time": datetime.time,
    "date-time": pydantic.AwareDatetime,
    "duration": datetime.timedelta,
    "uri": pydantic.AnyUrl,
    "uuid4": pydantic.UUID4,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipvanyinterface": pydantic.IPvAnyInterface,
    "ipvanynetwork": pydantic.IPvAnyNetwork,
    "base64": pydantic.Base64Bytes,
    "fraction": fractions.Fraction,
    "regex": re.Pattern,
}
LONG_HOST = ".".join(["a" * 63] * 4)
EDGES = {
    "time": (["23:59:59.5Z", "00:00:00-08:00"], ["23:59:60Z", "24:00:00Z"]),
    "date-time": (["2000-02-29T00:00:00Z"], ["1900-02-29T00:00:00Z", "2016-12-31T23:59:60Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "P2W"], ["P", "P1000000000D", "PT9999999H"]),
    "hostname": (["a", "3m.co-op.uk", LONG_HOST[2:]], ["a.1", "xn--a.com", "a-.b", LONG_HOST[1:]]),
    "email": (["a.b+c@d.info", "a@b.testing"], ["a@b", "a@b.TEST", "a@[1.1.1.1]", "a..b@c.de"]),
    "uri": (
        ["https://a:b@c.de:65535/x//y?q=1#z", "http://[::1]", "urn:a:b", "file:///a", "s3://b/k"],
        ["http:", "HTTP://", "http://a:65536", "http://1.2.3.256", "file://a:1/", "a b:c"],
    ),
    "uri-reference": (["", "../a?b#c", "//a.b/c", "mailto:a@b.c"], ["a b", ":a", "%g"]),
    "json-pointer": (["", '/a~1"/0'], ["a", "/~2"]),
}


@ROUTES
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", TYPES)
def test_pydantic_parses_every_value(name, more):
    state = start(json={"type": "string", "format": name, **more})
    adapter = pydantic.TypeAdapter(TYPES[name])
    generator = random.Random(0)
    texts = {text for _ in range(15) if (text := walk(state, generator, 20))}
    assert len(texts) > 3
    for text in texts:
        adapter.validate_json(text)


@ROUTES
@pytest.mark.parametrize("name", EDGES)
def test_the_edges_of_each_format(name, more):
    state = start(json={"type": "string", "format": name, **more})
    good, bad = EDGES[name]
    assert [text for text in good + bad if accepts(state, json.dumps(text))] == good


def test_the_dates_are_the_calendars():
    state = start(json={"type": "string", "format": "date"})
    leap = [year for year in range(10000) if accepts(state, f'"{year:04}-02-29"')]
    assert leap == list(filter(calendar.isleap, range(1, 10000)))
    assert not accepts(state, '"0000-01-01"')
    for month in range(1, 13):
        days = [day for day in range(40) if accepts(state, f'"2023-{month:02}-{day:02}"')]
        assert days == list(range(1, calendar.monthrange(2023, month)[1] + 1))
