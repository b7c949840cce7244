"""String formats as patterns, which a value must all match.

Each allows only what both the format's standard and pydantic's type for it accept. They are
written in the syntax that ECMAScript and Rust share. A format that is not here is an annotation.
"""

from collections.abc import Iterable
from string import ascii_lowercase


def _any(*options: str) -> str:
    return f"(?:{'|'.join(options)})"


def _other_than(words: Iterable[str], signs: str = "", started: bool = False) -> str:
    """A letter, then letters or `signs`, that spell none of the words in any case."""
    words = list(words)
    heads = sorted({word[0] for word in words if word})
    others = "".join(letter for letter in ascii_lowercase if letter not in heads)
    options = [f"[{others}{others.upper()}{signs if started else ''}][a-zA-Z{signs}]{{0,50}}"]
    for head in heads:
        tails = [word[1:] for word in words if word.startswith(head)]
        options.append(f"[{head}{head.upper()}]{_other_than(tails, signs, started=True)}")
    return _any(*options) + ("?" if started and "" not in words else "")


_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = _any(
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])",
    "(?:0[13-9]|1[0-2])-(?:29|30)",
    "(?:0[13578]|1[02])-31",
)
_DATE = _any(f"{_YEAR}-{_DAY}", f"(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29")
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_MINUTE})"

# Few enough digits that the days stay under a billion, and the seconds under 2^32.
_DAYS = "[0-9]{1,8}D"
_MONTHS = f"[0-9]{{1,7}}M(?:{_DAYS})?"
_SECONDS = "[0-9]{1,7}S"
_MINUTES = f"[0-9]{{1,7}}M(?:{_SECONDS})?"
_CLOCK = "T" + _any(f"[0-9]{{1,6}}H(?:{_MINUTES})?", _MINUTES, _SECONDS)
_CALENDAR = _any(f"[0-9]{{1,6}}Y(?:{_MONTHS})?", _MONTHS, _DAYS)
_DURATION = "P" + _any(f"{_CALENDAR}(?:{_CLOCK})?", _CLOCK, "[0-9]{1,8}W")

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = _any(f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)))
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
# A network's host bits are zero. These are the prefixes that end with an octet or a group.
_IPV4_NETWORK = _any(*(r"\.".join([_OCTET] * n + ["0"] * (4 - n)) + f"/{8 * n}" for n in range(5)))
_IPV6_NETWORK = _any(*(f"{_groups(n)}::/{16 * n}" for n in range(8)))

_ALNUM = "[a-zA-Z0-9]"
_INNER = "[a-zA-Z0-9-]"
# Hyphens in the third and fourth places would mark a label as Punycode.
_FROM_THIRD = f"(?:{_ALNUM}{_INNER}{{0,59}}{_ALNUM}|-{_ALNUM}(?:{_INNER}{{0,58}}{_ALNUM})?)"
_FROM_SECOND = f"(?:{_INNER}?{_ALNUM}|{_INNER}{_FROM_THIRD})?"
_SUBDOMAIN = rf"(?:{_ALNUM}{_FROM_SECOND}\.)"
_HOSTNAME = f"{_SUBDOMAIN}*[a-zA-Z]{_FROM_SECOND}"  # one that ends in a number is read as IPv4

_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_PUBLIC = _other_than(["arpa", "invalid", "local", "localhost", "onion", "test"])
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_SUBDOMAIN}+{_PUBLIC}", "[^@]{1,64}@[^@]{1,189}"


def _url_character(more: str) -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_PATH = f"(?:/{_url_character(':@/')}*)?"
_ROOTLESS = f"{_url_character(':@')}+{_PATH}"
_QUERY = rf"(?:\?{_url_character(':@/?')}*)?(?:#{_url_character(':@/?')}*)?"
_PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_HOST = _any(_HOSTNAME, _IPV4, rf"\[{_IPV6}\]")
_AUTHORITY = f"//(?:{_url_character(':')}*@)?{_HOST}(?::{_PORT})?"
# Web schemes need a host, and a file has no port or user.
_OTHER_SCHEME = _other_than(["file", "ftp", "http", "https", "ws", "wss"], "0-9+.-")
_URI = (
    _any(
        f"(?:https?|wss?|ftp|{_OTHER_SCHEME}):{_AUTHORITY}{_PATH}",
        f"(?:file|{_OTHER_SCHEME}):(?://)?/(?:{_ROOTLESS})?",
        f"{_OTHER_SCHEME}:{_ROOTLESS}",
    )
    + _QUERY
)
_RELATIVE = _any(_AUTHORITY + _PATH, f"/(?:{_ROOTLESS})?", f"{_url_character('@')}+{_PATH}", "")
_REFERENCE = _any(_URI, _RELATIVE + _QUERY)
_VARIABLE = r"[a-zA-Z_][a-zA-Z0-9_]*\*?"
_TEMPLATE = rf"(?:[a-zA-Z0-9._~!$&()*+,;=:@/?#-]|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"

# Regexes are not a regular language. These nest groups once, and mean the same in every dialect.
_ESCAPE = r"\\[dDsSwW.*+?^$|/(){}\[\]\\]"
_CLASS = r"\[\^?(?:[a-zA-Z0-9_ .,:/@+]|a-z|A-Z|a-f|A-F|0-9|1-9|\\[dsw.-])+-?\]"
_SINGLE = _any("[a-zA-Z0-9 _.,:;/@#%&=<>!~'\"-]", _ESCAPE, _CLASS)
_TIMES = r"(?:[*+?]|\{[0-9]{1,2},?\}|\{[01],[1-9][0-9]?\})?"
_FLAT = f"(?:{_SINGLE}{_TIMES}|[|^$])*"
_REGEX = rf"(?:(?:{_SINGLE}|\((?:\?:)?{_FLAT}\)){_TIMES}|[|^$])*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_FORMATS: dict[str, str | tuple[str, ...]] = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email idn-email name-email": _EMAIL,
    "hostname idn-hostname host-name": (_HOSTNAME, ".{1,253}"),
    "ipv4 ip-address": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": _any(_IPV4, _IPV6),
    "ipv4interface cidrv4": _IPV4_INTERFACE,
    "ipv6interface cidrv6": _IPV6_INTERFACE,
    "ipvanyinterface": _any(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _any(_IPV4_NETWORK, _IPV6_NETWORK),
    "uri iri url multi-host-uri": _URI,
    "uri-reference iri-reference": _REFERENCE,
    "uri-template": _TEMPLATE,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9]{{1,9}})(?:#|{_POINTER})",
    "regex": _REGEX,
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64 byte": _base64("[a-zA-Z0-9+/]"),
    "fraction": "-?[0-9]{1,30}(?:/[1-9][0-9]{0,29})?",
}
FORMATS = {
    name: tuple(f"^{_any(part)}$" for part in ([parts] if isinstance(parts, str) else parts))
    for names, parts in _FORMATS.items()
    for name in names.split()
}

# To break a format, a string must fail its pattern here, which every valid value matches.
OUTLINES = {
    "date": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$",
    "time": "^[0-9]{2}:[0-9]{2}",
    "date-time": "^[0-9]{4}-[0-9]{2}-[0-9]{2}[tT ]",
    "duration": "^[+-]?P",
    "email": "@",
    "idn-email": "@",
    "hostname": "^[^ /:@]*$",
    "ipv4": r"^[0-9]+(?:\.[0-9]+){3}$",
    "ipv6": "^[0-9a-fA-F]*:[0-9a-fA-F]*:",
    "uri": "^[a-zA-Z][a-zA-Z0-9+.-]*:",
    "iri": "^[a-zA-Z][a-zA-Z0-9+.-]*:",
    "uuid": "^.{8}-.{4}-.{4}-.{4}-",
}
