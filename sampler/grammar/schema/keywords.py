"""What the keywords of each JSON type do to a shape, and the ways to break them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .document import Claim, Document, Node, Term, term
from .formats import FORMATS, OUTLINES
from .shape import KINDS, Bound, Kind, Shape

_SIZES: dict[Kind, str] = {"string": "Length", "array": "Items", "object": "Properties"}
_OF_OBJECTS = {"properties", "patternProperties", "additionalProperties"}


def met(shape: Shape, node: Node, document: Document) -> Shape:
    keywords = node.keywords
    if size := _SIZES.get(shape.kind):
        shape = shape.sized(keywords.get(f"min{size}", 0), keywords.get(f"max{size}"))
    match shape.kind:
        case "number":
            multiples = tuple((divisor, True) for divisor in _divisors(keywords))
            return shape._replace(
                low=max([shape.low, *_bounds(keywords, "minimum", 1)]),
                high=max([shape.high, *_bounds(keywords, "maximum", -1)]),
                multiples=tuple(dict.fromkeys(shape.multiples + multiples)),
            )
        case "string":
            patterns = [keywords["pattern"]] if "pattern" in keywords else []
            patterns += FORMATS.get(keywords.get("format", ""), ())
            found = tuple((pattern, True) for pattern in patterns)
            return shape._replace(patterns=tuple(dict.fromkeys(shape.patterns + found)))
        case "array":
            return _array(shape, keywords, document)
        case "object":
            if keywords.keys() & _OF_OBJECTS and node not in shape.objects:
                shape = shape._replace(objects=(*shape.objects, node))
            names = Claim(document.node(keywords.get("propertyNames", True)), True)
            shape = shape._replace(names=term([*shape.names, names]))
            return shape.requiring(*keywords.get("required", ()))
    return shape


def broken(shape: Shape, node: Node, document: Document) -> Iterator[Shape]:
    """Each breaks a keyword of its own type. An object's properties are left to the solver."""
    keywords = node.binding
    if size := _SIZES.get(shape.kind):
        if least := keywords.get(f"min{size}"):
            yield shape.sized(most=least - 1)
        if (most := keywords.get(f"max{size}")) is not None:
            yield shape.sized(least=most + 1)
    match shape.kind:
        case "number":
            for value, exclusive in _bounds(keywords, "minimum", 1):
                yield shape._replace(high=max(shape.high, Bound(-value, not exclusive)))
            for value, exclusive in _bounds(keywords, "maximum", -1):
                yield shape._replace(low=max(shape.low, Bound(-value, not exclusive)))
            for divisor in _divisors(keywords):
                yield shape._replace(multiples=(*shape.multiples, (divisor, False)))
        case "string":
            for pattern in keywords.get("pattern"), OUTLINES.get(keywords.get("format", "")):
                if pattern is not None:
                    yield shape._replace(patterns=(*shape.patterns, (pattern, False)))
        case "array":
            prefix, rest = _positions(keywords)
            for index, schema in enumerate([*prefix, rest]):
                failing = (Claim(document.node(schema), False),)
                yield with_items(shape, [()] * index + [failing], ()).sized(least=index + 1)
            if "contains" in keywords and keywords.get("minContains", 1):
                yield with_items(shape, [], (Claim(document.node(keywords["contains"]), False),))


def containing(shape: Shape, node: Node, document: Document) -> list[Shape]:
    """The items that `contains` asks for stand first, or just after a tuple."""
    wanted = document.node(node.keywords["contains"])
    count = node.keywords.get("minContains", 1)
    count = count if "minContains" in node.binding else max(count, 1)
    most = node.keywords.get("maxContains")
    if count > min(256, 256 if most is None else most):
        return []
    others: Term = () if most is None else (Claim(wanted, False),)
    found: list[Term] = [(Claim(wanted, True),)] * count
    return [
        with_items(shape, [others] * offset + found, others).sized(least=offset + count)
        for offset in sorted({0, len(shape.prefix) if count else 0})
    ]


def with_items(shape: Shape, prefix: list[Term], rest: Term) -> Shape:
    added = prefix + [rest] * (len(shape.prefix) - len(prefix))
    merged = tuple(term(shape.item(index) + claims) for index, claims in enumerate(added))
    return shape._replace(prefix=merged, items=term(shape.items + rest))


def closed(shape: Shape, since: int, node: Node) -> Shape:
    """Apply `unevaluatedProperties` to what the schemas met `since` then do not cover."""
    seen = [each.keywords for each in shape.objects[since:] if each.evaluates]
    if any("additionalProperties" in keywords for keywords in seen):
        return shape
    rest = {
        key: {name: True for keywords in seen for name in keywords.get(key, ())}
        for key in ("properties", "patternProperties")
    } | {"additionalProperties": node.keywords["unevaluatedProperties"]}
    return shape._replace(objects=(*shape.objects, Node(rest, {})))


def unevaluated(shape: Shape, since: int) -> Shape:
    """The schemas met `since` then hold, but `closed` will not see them."""
    hidden = (replace(node, evaluates=False) for node in shape.objects[since:])
    return shape._replace(objects=(*shape.objects[:since], *hidden))


def has_type(keywords: dict[str, Any], kind: Kind) -> bool:
    types = keywords.get("type", KINDS)
    return kind in types or (kind == "number" and "integer" in types)


def enums(keywords: dict[str, Any]) -> list[list[Any]]:
    return [keywords[key] for key in ("const", "enum") if key in keywords]


def exactly(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """A schema of one array or object, in keywords that every draft has."""
    if isinstance(value, list):
        items = [{"enum": [item]} for item in value]
        return {"items": items, "minItems": len(value), "maxItems": len(value)}
    properties = {name: {"enum": [item]} for name, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def dependencies(keywords: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each property, with the names or the schema that it calls for."""
    for key in ("dependencies", "dependentRequired", "dependentSchemas"):
        yield from keywords.get(key, {}).items()


def _array(shape: Shape, keywords: dict[str, Any], document: Document) -> Shape:
    def claims(schema: Any) -> Term:
        return (Claim(document.node(schema), True),)

    prefix, rest = _positions(keywords)
    if rest is True:
        rest = keywords.get("unevaluatedItems", True)
    shape = with_items(shape, list(map(claims, prefix)), claims(rest))
    if "prefixItems" in keywords and document.draft < 2020:  # then `items` covers them too
        prefix, rest = _positions({k: v for k, v in keywords.items() if k != "prefixItems"})
        shape = with_items(shape, list(map(claims, prefix)), claims(rest))
    return shape._replace(unique=shape.unique or keywords.get("uniqueItems", False))


def _positions(keywords: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of the first items, and that of the rest."""
    items = keywords.get("items", True)
    if isinstance(items, list):
        return items, keywords.get("additionalItems", True)
    return keywords.get("prefixItems", []), items


def _bounds(keywords: dict[str, Any], key: str, sign: int) -> Iterator[Bound]:
    exclusive = keywords.get(f"exclusive{key.title()}", False)
    if key in keywords:
        yield Bound(sign * keywords[key], exclusive is True)  # as draft 4 has it
    if not isinstance(exclusive, bool):
        yield Bound(sign * exclusive, True)


def _divisors(keywords: dict[str, Any]) -> Iterator[float]:
    if "number" not in keywords.get("type", ["number"]):
        yield 1
    if "multipleOf" in keywords:
        yield keywords["multipleOf"]
