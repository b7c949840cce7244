"""The error for a request that is refused before anything is queued."""


class RequestError(ValueError):
    """`param` is the field at fault, and the message starts with it."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(param, problem)
        self.param = param

    def __str__(self) -> str:
        return ": ".join(self.args)
