"""The base class of config sections, and the constrained types of their keys."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    Tag,
    ValidationError,
    model_validator,
)

from cpift.config.peer_keys import PEER_KEY_HINTS

_LORA_KEY_PREFIXES = ("lora", "qlora", "peft", "adapter")


def _reject_boolean(value: object) -> object:
    # YAML parses `yes` and `off` as booleans, which pydantic would convert to 1 and 0.
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Sweep = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Number = Annotated[float, BeforeValidator(_reject_boolean), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
UnitInterval = Annotated[Number, Field(le=1)]
Count = Annotated[int, BeforeValidator(_reject_boolean), Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]
Item = TypeVar("Item")
OneOrMany = Annotated[
    Annotated[Item, Tag("[one]")] | Annotated[tuple[Item, ...], Field(min_length=1), Tag("[several]")],
    Discriminator(lambda value: "[several]" if isinstance(value, list | tuple) else "[one]"),
]


def as_list[Item](value: Item | tuple[Item, ...]) -> list[Item]:
    """Return `value` as a list without duplicates."""
    return list(dict.fromkeys(value)) if isinstance(value, tuple) else [value]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate_keys(cls, raw_config: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Report each unknown key with a hint, together with the errors in the known keys' values."""
        if not isinstance(raw_config, Mapping):
            return handler({} if raw_config is None else raw_config)  # None is an empty YAML section
        errors: list[Any] = [
            {"type": "value_error", "ctx": {"error": f"unknown key {key!r}; {cls._get_hint(str(key).lower())}"}}
            for key in raw_config
            if key not in cls.model_fields
        ]
        if not errors:
            return handler(raw_config)
        try:
            handler({key: value for key, value in raw_config.items() if key in cls.model_fields})
        except ValidationError as error:
            errors += error.errors()
        raise ValidationError.from_exception_data(cls.__name__, errors)

    @classmethod
    def _get_hint(cls, key: str) -> str:
        if key in PEER_KEY_HINTS:
            return PEER_KEY_HINTS[key]
        if key.startswith(_LORA_KEY_PREFIXES):
            return (
                "low-rank training is set at the top, as `lora: {rank: 16, quantize: 4bit}`, and an adapter that you "
                "have trained can be a task's `checkpoint`"
            )
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section) and key in type(field.default).model_fields:
                return f"it belongs under {name!r}"
        if nearest := difflib.get_close_matches(key, cls.model_fields, n=1):
            return f"the nearest valid key is {nearest[0]!r}"
        return f"the valid keys here are {', '.join(cls.model_fields)}"
