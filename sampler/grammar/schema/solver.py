"""Work out the shapes of the values that meet some schemas and break others.

The invariant: every member of a shape is in the term. Negations are pushed down to single keywords,
so leaving out any alternative keeps that true. That is done where a keyword cannot be enforced,
and where alternatives would multiply.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..limits import MAX_STEPS, Budget
from .document import NEVER, Claim, Document, Node, Term, term
from .keywords import (
    broken,
    closed,
    containing,
    dependencies,
    enums,
    exactly,
    has_type,
    met,
    unevaluated,
)
from .shape import KINDS, SCALARS, Kind, Shape, everything, kind_of
from .tags import Tags, apart
from .texts import Texts

_MOST_SHAPES = 32  # that are kept where two lists of alternatives multiply
_MOST_PROPERTIES = 600  # in all of those, since llguidance limits what it tracks at one place
_MOST_WAYS = 8  # to break one schema
# What a way to break a schema costs: fewer values, a property that was optional, or a foreign one.
_NARROWS = 1
_REQUIRES = 2
_INVENTS = 100


class Solver:
    def __init__(self, document: Document, texts: Texts, budget: Budget) -> None:
        self._document = document
        self._texts = texts
        self._budget = budget
        self._tags = Tags(document, budget)
        self._solved: dict[tuple[Term, Kind], list[Shape] | None] = {}
        self._constants: dict[tuple[int, Kind], dict[Any, None]] = {}

    def shapes(self, claims: Term, kind: Kind) -> list[Shape]:
        if (claims, kind) not in self._solved:
            self._solved[claims, kind] = None
            self._solved[claims, kind] = self._solve(everything(kind), claims)
        shapes = self._solved[claims, kind]
        assert shapes is not None
        return shapes

    def member(self, shape: Shape, name: str) -> Term:
        """What the value of that property must be."""
        self._budget.spend(1 + len(shape.objects) + len(shape.members) // 16)
        if shape.names and not self._solve(Shape("string", (name,)), shape.names):
            return NEVER
        claims = [
            Claim(node, True)
            for parent in shape.objects
            for node in self._applying(parent.keywords, name, surely=False)
        ]
        return term(claims + [each for key, more in shape.members if key == name for each in more])

    def listed(self, shape: Shape) -> list[str]:
        """The properties that it knows by name, in the schema's order."""
        names = [name for node in shape.objects for name in node.keywords.get("properties", ())]
        if shape.names:
            names += [
                name for each in self.shapes(shape.names, "string") for name in each.values or ()
            ]
        names += [*shape.required, *(name for name, _ in shape.members)]
        self._budget.spend(len(names) // 16)
        return list(dict.fromkeys(names))

    @property
    def _hurried(self) -> bool:
        """With much of the budget gone, alternatives are no longer multiplied at all."""
        return self._budget.spent > MAX_STEPS // 4

    def _applying(self, keywords: dict[str, Any], name: str, surely: bool) -> list[Node]:
        """The schemas that surely apply to a property, or all that may."""
        schemas = [keywords["properties"][name]] if name in keywords.get("properties", ()) else []
        covered = bool(schemas)
        for pattern, schema in keywords.get("patternProperties", {}).items():
            must = self._texts.surely(pattern, True, name)
            may = must or not self._texts.surely(pattern, False, name)
            schemas += [schema] * (must if surely else may)
            covered |= may if surely else must
        if not covered:
            schemas.append(keywords.get("additionalProperties", True))
        return list(map(self._document.node, schemas))

    def _possible(self, claims: Term) -> bool:
        """Only guides the search, so it takes a term that is still being solved to have members."""
        return claims != NEVER and any(
            self._solved.get((claims, kind), []) is None
            or any(
                len(shape.patterns) < 2 or self._texts.exists(self._texts.of(shape))
                for shape in self.shapes(claims, kind)
            )
            for kind in KINDS
        )

    def _solve(self, shape: Shape, claims: Term) -> list[Shape]:
        shapes = [shape._replace(denied=tuple(node for node, holds in claims if not holds))]
        for node, holds in claims:
            if holds:
                shapes = self._each(shapes, self._meet, node)
        # Schemas are broken last, when it shows which ways to break them cost nothing.
        while any(shape.denied for shape in shapes):
            shapes = self._each(shapes, self._break_next)
        return list(dict.fromkeys(shape._replace(loss=0) for shape in shapes))

    def _each(
        self, shapes: list[Shape], step: Callable[..., list[Shape]], *given: Any
    ) -> list[Shape]:
        """Where the results are too many, every shape keeps its first, then its second."""
        self._budget.spend(len(shapes) // 2)
        results = [found for shape in shapes if (found := step(shape, *given))]
        if len(results) <= 1:
            return results[0] if results else []
        width = sum(len(node.keywords.get("properties", ())) for node in results[0][0].objects)
        room = min(_MOST_SHAPES, _MOST_PROPERTIES // (width + 1)) * (not self._hurried)
        room = max(room, len(results), *map(len, results))
        merged = (each for rank in itertools.zip_longest(*results) for each in rank if each)
        return list(itertools.islice(merged, room))

    def _checked(self, shape: Shape) -> list[Shape]:
        """The shape with its values filtered, or nothing if it is plainly empty."""
        self._budget.spend(1 + (len(shape.required) + len(shape.prefix)) // 8)
        if shape.values is not None:
            self._budget.spend(len(shape.values) * (1 + len(shape.multiples)) // 2)
            values = tuple(value for value in shape.values if self._holds(shape, value))
            return [Shape(shape.kind, values, denied=shape.denied, loss=shape.loss)] * bool(values)
        if shape.most is not None and shape.most < max(shape.least, len(shape.required)):
            return []
        if shape.low.value > -shape.high.value or NEVER in shape.prefix[: shape.least]:
            return []
        return [shape]

    def _holds(self, shape: Shape, value: Any) -> bool:
        if shape.kind == "string":
            found = (self._texts.surely(pattern, must, value) for pattern, must in shape.patterns)
            return shape.holds_count(len(value)) and value not in shape.excluded and all(found)
        return shape.holds_number(value) if shape.kind == "number" else True

    def _filled(self, shapes: list[Shape], names: Iterable[str]) -> list[Shape]:
        """Those in which each of these properties that is required can have a value."""
        names = set(names)
        return [
            shape
            for shape in shapes
            if all(self._possible(self.member(shape, n)) for n in shape.required if n in names)
        ]

    def _enumerated(self, values: list[Any], kind: Kind) -> dict[Any, None]:
        """Those of that kind: scalars as they are, and the others as schemas."""
        key = id(values), kind
        if key not in self._constants:
            self._budget.spend(len(values) // 16)
            found = [value for value in values if kind_of(value) == kind]
            if kind not in SCALARS:
                found = [self._document.node(exactly(value)) for value in found]
            self._constants[key] = dict.fromkeys(found)
        return self._constants[key]

    # Meeting a schema

    def _meet(self, shape: Shape, node: Node) -> list[Shape]:
        self._budget.spend()
        keywords = node.keywords
        if not has_type(keywords, shape.kind):
            return []
        shapes = [shape]
        for values in enums(keywords):
            shapes = self._each(shapes, self._meet_enum, self._enumerated(values, shape.kind))
        # Properties come in the order in which they are written.
        early = itertools.takewhile(lambda key: key != "properties", keywords)
        first = [key for key in early if key in ("$ref", "allOf")]
        for key in [*first, "", *(key for key in ("$ref", "allOf") if key not in first)]:
            for part in self._parts(node, key) if key and shapes else ():
                shapes = self._each(shapes, self._meet, part)
            if not key:
                shapes = self._each(shapes, self._meet_own, node)
        if shapes:
            shapes = self._meet_choices(shapes, node)
        if shape.kind == "object" and "unevaluatedProperties" in keywords:
            self._budget.spend(sum(len(self.listed(each)) for each in shapes) // 8)
            shapes = [closed(each, len(shape.objects), node) for each in shapes]
        return shapes

    def _parts(self, node: Node, key: str) -> list[Node]:
        if key == "$ref":
            return [self._document.target(node)] if key in node.keywords else []
        return list(map(self._document.node, node.keywords.get(key, ())))

    def _meet_enum(self, shape: Shape, values: dict[Any, None]) -> list[Shape]:
        if shape.kind not in SCALARS:
            shapes = [each for node in values for each in self._meet(shape, node)]
            return [unevaluated(each, len(shape.objects)) for each in shapes]
        kept = values if shape.values is None else (each for each in shape.values if each in values)
        return self._checked(shape._replace(values=tuple(kept))) if values else []

    def _meet_own(self, shape: Shape, node: Node) -> list[Shape]:
        shapes = self._checked(met(shape, node, self._document))
        if shape.kind == "object" and (shape.objects or shape.members):
            touched = [*node.keywords.get("properties", ()), *node.keywords.get("required", ())]
            return self._filled(shapes, touched)
        return shapes

    def _meet_choices(self, shapes: list[Shape], node: Node) -> list[Shape]:
        keywords = node.keywords
        kind = shapes[0].kind
        if kind == "object" and node.tag and ("oneOf" in keywords or "anyOf" in keywords):
            shapes = [shape.requiring(node.tag) for shape in shapes]
        for key in ("anyOf", "oneOf"):
            if key in keywords:
                shapes = self._each(shapes, self._meet_any, self._parts(node, key), key == "oneOf")
        if "not" in keywords:
            shapes = [shape.denying(self._document.node(keywords["not"])) for shape in shapes]
        if "if" in keywords:
            shapes = self._each(shapes, self._meet_condition, *self._condition(keywords))
        if kind == "array" and "contains" in keywords:
            shapes = self._each(shapes, containing, node, self._document)
            shapes = self._each(shapes, self._checked)
        ignored = "dependencies" in keywords and "dependencies" not in node.binding
        for name, needs in dependencies(keywords) if kind == "object" else ():
            shapes = self._each(shapes, self._meet_dependency, name, self._needs(needs), ignored)
        return shapes

    def _meet_any(self, shape: Shape, options: list[Node], only: bool) -> list[Shape]:
        found = [
            (n, each) for n, option in enumerate(options) for each in self._meet(shape, option)
        ]
        if not only or not found:
            return [each for _, each in found]
        tags = [self._tags.of_schema(option, shape.kind) for option in options]
        shapes = []
        for index, each in found:
            self._budget.spend(1 + (len(options) + len(each.denied)) // 8)
            own = self._tags.of_shape(each)
            rivals = (n for n, theirs in enumerate(tags) if n != index and not apart(own, theirs))
            shapes.append(each.denying(*(options[n] for n in rivals)))
        return shapes

    def _condition(self, keywords: dict[str, Any]) -> list[Node]:
        return [self._document.node(keywords.get(key, True)) for key in ("if", "then", "else")]

    def _meet_condition(self, shape: Shape, test: Node, then: Node, otherwise: Node) -> list[Shape]:
        passing = self._each(self._meet(shape, test), self._meet, then)
        return self._meet(shape.denying(test), otherwise) + passing

    def _needs(self, needs: Any) -> Node:
        if isinstance(needs, list):
            return Node({"required": needs}, {"required": needs})
        return self._document.node(needs)

    def _meet_dependency(self, shape: Shape, name: str, needs: Node, ignored: bool) -> list[Shape]:
        absent = [] if name in shape.required else [shape.claiming(name, NEVER)]
        present = self._filled(self._meet(shape.requiring(name), needs), [name])
        if ignored:
            present = [unevaluated(each, len(shape.objects)) for each in present]
        return absent + present

    # Breaking a schema

    def _break_next(self, shape: Shape) -> list[Shape]:
        if not shape.denied:
            return [shape]
        return self._break(shape._replace(denied=shape.denied[1:]), shape.denied[0])

    def _break(self, shape: Shape, node: Node) -> list[Shape]:
        self._budget.spend(1 + len(shape.denied) // 64)
        if not has_type(node.binding, shape.kind):
            return [shape]
        ways = []
        for way in self._ways(shape, node):
            if way.loss == shape.loss:
                return [way]
            ways.append(way)
        ways.sort(key=lambda way: way.loss)
        natural = [way for way in ways if way.loss - shape.loss < _INVENTS]
        return (natural or ways)[: 1 if self._hurried else _MOST_WAYS]

    def _ways(self, shape: Shape, node: Node) -> Iterator[Shape]:
        keywords = node.binding
        for values in enums(keywords):
            yield from self._break_enum(shape, self._enumerated(values, shape.kind))
        for way in broken(shape, node, self._document):
            yield from _priced(shape, self._checked(way))
        if shape.kind == "object":
            yield from self._break_properties(shape, keywords)
        for key in ("$ref", "allOf"):
            for part in self._parts(node, key) if key in keywords else ():
                yield from self._break(shape, part)
        for key in ("anyOf", "oneOf"):
            if key in keywords:
                yield from self._break_all(shape, self._parts(node, key))
        if "not" in keywords:
            yield from _priced(shape, self._meet(shape, self._document.node(keywords["not"])))
        if "if" in keywords:
            test, then, otherwise = self._condition(keywords)
            yield from self._each(_priced(shape, self._meet(shape, test)), self._break, then)
            yield from self._break_all(shape, [otherwise, test])

    def _break_all(self, shape: Shape, nodes: Iterable[Node]) -> list[Shape]:
        shapes = [shape]
        for node in nodes:
            shapes = self._each(shapes, self._break, node)
        return shapes

    def _break_enum(self, shape: Shape, values: dict[Any, None]) -> list[Shape]:
        if shape.kind not in SCALARS or not values:
            return self._break_all(shape, values)
        self._budget.spend(len(shape.values or (*shape.excluded, *values)) // 16)
        if shape.values is None:
            return _priced(shape, [shape._replace(excluded=(*shape.excluded, *values))])
        kept = tuple(value for value in shape.values if value not in values)
        return _priced(shape, [shape._replace(values=kept)] if kept else [])

    def _break_properties(self, shape: Shape, keywords: dict[str, Any]) -> Iterator[Shape]:
        for name in keywords.get("required", ()):
            if name not in shape.required:
                free = self.member(shape, name) == NEVER
                yield shape if free else shape.claiming(name, NEVER).costing(_NARROWS)
        listed = dict.fromkeys([*shape.required, *self.listed(shape)])
        declared = keywords.get("properties", {})
        ways = []
        for name in dict.fromkeys(
            [*(name for name in listed if name in declared), *listed, *declared]
        ):
            for node in self._applying(keywords, name, surely=True):
                claims = self.member(shape, name)
                if self._possible(term([*claims, Claim(node, False)])):
                    way = shape.requiring(name).claiming(name, (Claim(node, False),))
                    loss = _REQUIRES * (name not in shape.required) if name in listed else _INVENTS
                    if self._possible(term([*claims, Claim(node, True)])):
                        loss += _NARROWS
                    elif not loss or (name in declared and name in listed):
                        yield from self._checked(way.costing(loss))  # a tag, which is enough
                        return
                    ways += self._checked(way.costing(loss))
        yield from ways
        for name, needs in dependencies(keywords):
            for way in self._filled([shape.requiring(name)], [name]):
                yield from self._break(way.costing(_REQUIRES), self._needs(needs))


def _priced(shape: Shape, ways: list[Shape]) -> list[Shape]:
    return [way if way == shape else way.costing(_NARROWS) for way in ways]
