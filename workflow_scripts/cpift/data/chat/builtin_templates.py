"""The chat templates that `chat_template` can name. To add one, write `templates/NAME.jinja` and list it here."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class BuiltinTemplate:
    name: str
    response_template: dict[str, Any]  # how transformers parses a response

    def read_source(self) -> str:
        return files("cpift.data.chat").joinpath(f"templates/{self.name}.jinja").read_text(encoding="utf-8")


_CHATML = BuiltinTemplate(
    "chatml",
    {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": {
                "open_pattern": r"\s*<tool_call>",
                "close": "</tool_call>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close_pattern": r"\s*<\|im_end\|>"},
        },
    },
)
BUILTIN_TEMPLATES = {template.name: template for template in (_CHATML,)}
