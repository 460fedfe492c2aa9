"""Every error that jaxinfer raises on purpose. Each message says what happened and what to do."""


class JaxinferError(Exception):
    exit_status = 1


class UsageError(JaxinferError, ValueError):
    """An option or argument that cannot be honoured."""

    exit_status = 2


class RequestError(UsageError):
    """One request is wrong; the engine and the other requests are unharmed."""


class CheckpointError(JaxinferError):
    """A model's files are missing, broken or of a kind that is not supported."""

    exit_status = 2


class NoTokenizerError(CheckpointError):
    """A model has no tokenizer at all, so it can be used with token ids only."""


class DoesNotFitError(JaxinferError):
    """There is not enough memory or disk."""

    exit_status = 3


class EngineError(JaxinferError):
    """The engine failed or has stopped, through no fault of the request."""
