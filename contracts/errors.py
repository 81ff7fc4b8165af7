"""Errors that are shown to people as they are, without a traceback."""


class StartupError(Exception):
    """The engine can't start. The message names the cause and the way out."""


class WeightsChangedError(StartupError):
    """A rebuilt engine loaded other weights than those that it has been serving."""


class AdapterError(StartupError):
    """An adapter can't be served. At run time, only the request to load it fails."""


class RequestError(Exception):
    """A request was refused or failed. Each dialect of the API has its own form for it."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code


class PromptTooLongError(RequestError):
    """A prompt leaves no room for an answer in the model's context."""

    tokens = 0  # that it has, at least
    most_tokens = 0  # that it may have
