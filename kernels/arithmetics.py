"""The arithmetics that a backend can follow, as the fingerprint names them."""

from dataclasses import dataclass

# A change to an arithmetic's bits raises its version, and no other's.
NUMERICS_VERSIONS = {"portable": 3, "tensor cores": 3, "unchecked": 3}


@dataclass(frozen=True)
class Arithmetic:
    """Everything about a backend that can change a bit."""

    name: str
    libraries: str | None = None  # those that its bits depend on, with the processor

    @property
    def version(self) -> int:
        return NUMERICS_VERSIONS[self.name]

    def __str__(self) -> str:
        return self.name if self.libraries is None else f"{self.name}, {self.libraries}"


PORTABLE = Arithmetic("portable")
