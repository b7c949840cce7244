"""The error for whatever is refused before serving begins."""


class StartupError(ValueError):
    """The engine cannot start as asked. The message is one line, meant for the user."""
