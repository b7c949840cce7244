"""What a parser finds in a reply, in this order: reasoning, text, and then each call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next piece of a call's arguments, which join into a JSON object."""

    index: int
    text: str


Event = Reasoning | Text | CallStart | Arguments
