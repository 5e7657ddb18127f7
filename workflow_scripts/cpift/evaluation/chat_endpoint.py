"""A client for the judge's OpenAI-compatible endpoint. The `openai` package sends and retries the requests."""

import base64
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, unquote_to_bytes, urlsplit

import openai
from openai.lib import rate_limit_retry_budget

from cpift.config import Judge
from cpift.errors import UserError

_MAX_QUOTE_LENGTH = 300
_CONNECT_TIMEOUT_SECONDS = 10
_RATE_LIMIT_TIMEOUT_SECONDS = 3600  # without a budget, the client does not honor a Retry-After above 120 s
# OpenAI's reason for a complete reply is "stop". Compatible servers also use these, or omit it.
_COMPLETE_FINISH_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "", None)


class UnavailableError(Exception):
    """The endpoint is still unreachable, overloaded or rate-limited after all retries."""


class RequestFailedError(Exception):
    """The endpoint returned an error that the request's content can cause, such as a context overflow."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class InvalidReplyError(Exception):
    """The endpoint reported success, but its reply is malformed or truncated."""


class ChatEndpoint:
    """Sends chat requests. The API key and the URL's user, password and query appear in no log or message."""

    def __init__(self, settings: Judge) -> None:
        parts = _split_url(settings.url)
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        base_url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self.url, self._host = f"{base_url}/chat/completions", parts.hostname
        authorization = _build_authorization(settings, parts)
        self._headers = {"Authorization": authorization or openai.omit}
        query = parse_qsl(parts.query, keep_blank_values=True)
        secrets = [parts.username, parts.password, authorization.partition(" ")[2]]
        secrets += [value for _, value in query] + re.split("[&=]", parts.query)[1::2]
        self._secrets = {form for secret in filter(None, secrets) for form in (secret, unquote(secret))}
        logging.getLogger("httpx2").addFilter(_hide_query)
        with _hide_openai_environment():
            self._client = openai.OpenAI(
                base_url=base_url,
                api_key="unused",  # each request sets or omits the Authorization header
                max_retries=settings.retries,
                timeout=openai.Timeout(settings.timeout, connect=_CONNECT_TIMEOUT_SECONDS),
                http_client=openai.DefaultHttpxClient(params=tuple(query)),
            )

    def request_completion(self, request: dict[str, Any]) -> str:
        """Return the text of a complete reply to `request`. Raise UserError for a wrong URL, key or quota."""
        try:
            with rate_limit_retry_budget(_RATE_LIMIT_TIMEOUT_SECONDS):
                response = self._client.chat.completions.with_raw_response.create(
                    **request, extra_headers=self._headers
                )
        except openai.APIConnectionError as error:
            raise UnavailableError(f"{self._host} does not answer ({type(error).__name__})") from None
        except openai.APIStatusError as error:
            raise self._convert_status_error(error) from None
        return self._parse_completion(response.text)

    def redact_text(self, text: str) -> str:
        """Return `text` on one line, with credentials removed, truncated to `_MAX_QUOTE_LENGTH` characters."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "…")
        return "".join(filter(str.isprintable, " ".join(text.split())))[:_MAX_QUOTE_LENGTH]

    def _convert_status_error(self, error: openai.APIStatusError) -> Exception:
        status_code, body = error.status_code, error.response.text
        message = f"{self._host} answered {status_code}: {self.redact_text(body)}"
        if status_code == 402 or "insufficient_quota" in body:
            return UserError(f"evaluation.judge: {message} Add credit to the account, or use another key.")
        if status_code in (401, 403, 404):
            return UserError(f"evaluation.judge: {message} Check `url`, `model` and `api_key_env`.")
        if status_code in (408, 409, 429) or status_code > 501:
            return UnavailableError(message)
        return RequestFailedError(message, status_code)

    def _parse_completion(self, body: str) -> str:
        try:
            choice = json.loads(body)["choices"][0]
            content, finish_reason = choice["message"]["content"], choice.get("finish_reason")
        except ValueError, LookupError, TypeError:
            # Some gateways report their provider's rate limit in a response with status 200.
            is_rate_limit = re.search(r'"code":\s*"?(429|529|rate_limit)', body)
            error_type = UnavailableError if is_rate_limit else InvalidReplyError
            raise error_type(f"{self._host} sent no `choices` with a message: {self.redact_text(body)}") from None
        if finish_reason not in _COMPLETE_FINISH_REASONS:
            raise InvalidReplyError(
                f"the reply is incomplete (finish_reason {self.redact_text(str(finish_reason))!r}). "
                "Check the server's token limit and content filter."
            )
        if not isinstance(content, str):
            raise InvalidReplyError(f"{self._host} sent a message without text `content`: {self.redact_text(body)}")
        return content


def _split_url(url: str) -> SplitResult:
    """Split `url`. Raise UserError if a secret could be parsed as the host or path, which are logged and cached."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment:
            return parts
    raise UserError(
        "evaluation.judge.url: invalid URL. In a user name, password or query, encode @ / ? # as %40 %2F %3F %23"
    )


def _build_authorization(settings: Judge, parts: SplitResult) -> str:
    """Return the Authorization header for the URL's login, or else for `api_key_env`; empty if there is neither."""
    key = os.environ.get(settings.api_key_env, "").strip() if settings.api_key_env else ""
    if settings.api_key_env and not (key and key.isascii() and key.isprintable()):
        problem = "contains invalid characters" if key else "is not set"
        raise UserError(f"evaluation.judge.api_key_env: the environment variable {problem}. Set it to the API key.")
    if parts.username or parts.password:
        login = unquote_to_bytes(f"{parts.username or ''}:{parts.password or ''}")
        return f"Basic {base64.b64encode(login).decode()}"
    return key and f"Bearer {key}"


@contextmanager
def _hide_openai_environment() -> Iterator[None]:
    """Temporarily unset OPENAI_* variables, from which a new client would send keys and headers to any host."""
    variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(variables)


def _hide_query(record: logging.LogRecord) -> bool:
    """Remove URL query strings, which may contain keys, from the log `record`."""
    record.msg, record.args = re.sub(r"\?\S+", "", record.getMessage()), None
    return True
