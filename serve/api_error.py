"""Why a request was not answered, in terms that every protocol can put in its own shape."""

import logging

from hybrid.errors import ContextLengthError, HybridError, InferenceError, RequestError

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it; nobody receives it but the log


class ApiError(Exception):
    """An HTTP error. `code` is a fixed word for programs and metrics; `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.overflow: ContextLengthError | None = None
        self.exit_code = 1  # of a command that asked


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "client_left", "the client closed the connection")


def api_error_of(error: BaseException) -> ApiError:
    """Turns an exception into an `ApiError`, and logs it unless the client caused it."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HybridError):
        if isinstance(error, RequestError):
            failure = ApiError(400, "invalid_request", str(error), error.path)
        else:
            log.error("%s", error)
            code = "inference_failed" if isinstance(error, InferenceError) else "internal_error"
            failure = ApiError(500, code, str(error))
        if isinstance(error, ContextLengthError):
            failure.code, failure.overflow = "context_length_exceeded", error
        failure.exit_code = error.exit_code
        return failure
    log.error("a request failed", exc_info=error)
    return ApiError(
        500, "internal_error", f"the request failed with {type(error).__name__}; see the server's log"
    )
