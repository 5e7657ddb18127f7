"""Parse the user's config, and report all invalid keys at once."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from cpift.config.extension import inherit_extended_config
from cpift.config.schema import Config
from cpift.errors import UserError


def parse_config(raw_config: Mapping[str, Any]) -> Config:
    """Validate `raw_config`. Raise UserError with one line per invalid key."""
    if isinstance(raw_config.get("extends"), str) and isinstance(raw_config.get("tasks", []), list):
        raw_config = inherit_extended_config(raw_config)
    try:
        return Config.model_validate(raw_config)
    except ValidationError as error:
        messages = _format_errors(error, raw_config)
        raise UserError("\n".join(f"config: {message}" for message in messages)) from None


def _format_errors(error: ValidationError, raw_config: Mapping[str, Any]) -> list[str]:
    """Return a line for each error. pydantic reports a bad value once per member of a union; the first is kept."""
    lines: dict[str, str] = {}
    for details in error.errors():
        key = _format_key_path(details["loc"], raw_config, missing=details["type"] == "missing")
        message = details["msg"].removeprefix("Value error, ")
        # A URL may contain a password.
        if details["type"] not in ("value_error", "missing") and not key.endswith(".url"):
            message += f", not {details['input']!r:.60}"
        line = f"{key}: {message}" if key else message
        lines.setdefault(line if message.startswith("unknown key") else key, line)
    return [line for message in lines.values() for line in message.splitlines()]


def _format_key_path(location: tuple[int | str, ...], raw_config: Any, missing: bool) -> str:
    """Format pydantic's error `location` as a config key such as `tasks[0].train`, without union member tags."""
    path = ""
    for part in location:
        if isinstance(raw_config, list) and isinstance(part, int):
            path, raw_config = f"{path}[{part}]", raw_config[part]
        elif isinstance(raw_config, Mapping) and (part in raw_config or (missing and part == location[-1])):
            path, raw_config = f"{path}.{part}", raw_config.get(part)
    return path.lstrip(".")
