"""The error for a request that is refused before anything is queued."""


class RequestError(ValueError):
    """`param` is the field at fault, and the message starts with it.

    `code` is OpenAI's name for the kind of error, where it has one that clients match on.
    """

    def __init__(self, param: str, problem: str, code: str | None = None) -> None:
        super().__init__(param, problem)
        self.param = param
        self.problem = problem
        self.code = code

    def __str__(self) -> str:
        return f"{self.param}: {self.problem}"
