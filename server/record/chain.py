"""Each writer's lines form a chain: a line's digest covers its own fields and the digest before.

There is no key, so a chain shows accidents and careless edits. Whoever can write the file can also
make a new chain.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field


class Link(BaseModel):
    """A record's `chain`."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    writer: str  # drawn for each chain
    index: Annotated[int, Field(ge=0)]
    previous: str | None  # the digest of the writer's line before
    digest: str

    @classmethod
    def after(cls, last: Self | None, content: str) -> Self:
        """For a line with this `content_digest`. None starts a chain."""
        writer = last.writer if last else secrets.token_hex(8)
        index = last.index + 1 if last else 0
        previous = last.digest if last else None
        digest = _digest(writer, index, previous, content)
        return cls(writer=writer, index=index, previous=previous, digest=digest)

    def seals(self, fields: Mapping[str, Any]) -> bool:
        """Whether a line's fields are as written. Its spaces and escapes may have changed."""
        own = {name: value for name, value in fields.items() if name != "chain"}
        content = content_digest([json.dumps(own, separators=(",", ":")).encode()])
        return self.digest == _digest(self.writer, self.index, self.previous, content)


def content_digest(pieces: Iterable[bytes]) -> str:
    """Of a record without its link, as JSON in ASCII with no spaces."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _digest(writer: str, index: int, previous: str | None, content: str) -> str:
    text = json.dumps([writer, index, previous, content], separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
