"""From whatever went wrong to an error that says what to do, with no credential in it."""

import logging
import re
import traceback
from typing import Final

from pydantic_ai import exceptions as ai

from acp_host.backends.model.providers import Endpoint
from acp_host.toolkit import INTERNAL_ERROR, OVERLOADED, QUOTA_EXHAUSTED, Redactor, RpcError

_DETAIL_LENGTH: Final = 500
_OVERFLOW: Final = re.compile(r"exceed.*context|context.*exceed|maximum context length", re.I)
_TOO_MUCH: Final = (
    "This is too much for {model}, even with the conversation summarised. Send a shorter prompt, "
    "use fewer tools, or choose a model with a larger context."
)
_ADVICE: Final[dict[type[Exception], str]] = {
    ai.ModelAuthenticationError: "{model} refused the key. Check {key}, and restart the agent.",
    ai.ModelQuotaExceededError: "The quota for {model} is used up. Check the account's billing.",
    ai.ModelRateLimitError: "{model} is rate limited. Wait {wait}, then send the prompt again.",
    ai.ModelUnavailableError: "{model} is overloaded. Wait {wait}, then send the prompt again.",
    ai.ModelNotFoundError: "The provider does not have {model}. Check its name and {url}.",
    ai.ModelRequestRejectedError: "{model} rejected the request. Change it, or the model.",
    ai.ModelConnectionError: (
        "The connection to {model} failed or was cut. Check the network, {url} and that the "
        "server is running, then send a prompt to go on."
    ),
    ai.ModelAPIError: "{model} failed. Send a prompt to try again.",
    ai.UnexpectedModelBehavior: "{model} gave an unusable answer. Send a prompt to try again.",
}


def is_overflow(error: BaseException) -> bool:
    """Whether a request did not fit. pydantic-ai does not know how local servers say so."""
    return isinstance(error, ai.ModelContextWindowExceededError) or (
        isinstance(error, ai.ModelAPIError) and bool(_OVERFLOW.search(_detail(error)[:2000]))
    )


def may_be_about_media(error: BaseException) -> bool:
    if isinstance(error, ai.ModelHTTPError):
        # llama.cpp says 500.
        said = error.status_code == 500 and "image" in _detail(error)
        return said or error.status_code in (400, 413, 415, 422)
    return isinstance(error, ai.ModelFeatureUnsupportedError)


def explain(
    error: BaseException, model: str, endpoint: Endpoint | None, secrets: Redactor
) -> RpcError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RpcError):
        return error
    advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), None)
    if is_overflow(error):
        advice = _TOO_MUCH
    elif advice is None:
        trace = secrets.clean("".join(traceback.format_exception(error)))
        logging.getLogger(__name__).error("The agent failed\n%s", trace)
        return RpcError(INTERNAL_ERROR, secrets.clean(RpcError.describing(error).message))
    seconds = getattr(error, "retry_after", None)
    message = advice.format(
        model=model,
        key=f"{endpoint.prefix}_API_KEY" if endpoint else "the provider's API key",
        url=f"{endpoint.prefix}_BASE_URL" if endpoint else "the provider's address",
        wait=f"{seconds:.0f} seconds" if seconds and seconds > 1 else "a little",
    )
    busy = isinstance(error, ai.ModelRateLimitError | ai.ModelUnavailableError)
    detail = secrets.clean(_detail(error))[:_DETAIL_LENGTH]
    is_spent = isinstance(error, ai.ModelQuotaExceededError)
    return RpcError(
        QUOTA_EXHAUSTED if is_spent else OVERLOADED if busy else INTERNAL_ERROR,
        f"{message} ({detail})",
    )


def _detail(error: BaseException) -> str:
    if not isinstance(error, ai.ModelHTTPError):
        return str(getattr(error, "message", error))
    if error.status_code == 401:
        return "HTTP 401"  # its body may quote part of the key, which no masking would find
    body = error.body
    for name in ("error", "message"):
        body = body.get(name, body) if isinstance(body, dict) else body
    return f"HTTP {error.status_code}: {body}"
