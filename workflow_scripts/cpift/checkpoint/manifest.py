"""Metadata of a model's tensors, keyed by canonical name: the name in the base model's files."""

from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import NamedTuple, Self

from cpift.errors import UserError
from cpift.utils.files import read_json, write_json

MANIFEST_FILE = "cpift-manifest.json"
BLOCK_ELEMENTS = 1 << 20


class Block(NamedTuple):
    """A contiguous range of a flattened tensor: the unit of reading, computation and writing."""

    tensor: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: list[int]
    dtype: str
    trainable: bool = True
    loaded: list[str] = field(default_factory=list)  # its names in the loaded model; empty if it is not loaded
    aliases: list[str] = field(default_factory=list)  # its possible names in other checkpoints
    tied: list[str] = field(default_factory=list)  # other parameters that share its values

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that a checkpoint may use for the tensor, starting with the canonical name."""
        return self.name, *self.aliases, *self.tied

    def find_stored_names(self, stored: Container[str]) -> list[str]:
        return [name for name in self.names if name in stored]

    def iter_blocks(self) -> Iterator[Block]:
        for start in range(0, self.numel, BLOCK_ELEMENTS):
            yield Block(self.name, start, min(start + BLOCK_ELEMENTS, self.numel))

    @property
    def layer(self) -> int | None:
        return next((int(part) for part in self.name.split(".") if part.isdigit()), None)

    @property
    def module(self) -> str:
        """The module name without its layer prefix and indices, such as `mlp.up_proj` or `embed_tokens`."""
        parts = self.name.removesuffix(".weight").removesuffix(".bias").split(".")
        if self.layer is None:
            return parts[-1]
        return ".".join(part for part in parts[parts.index(str(self.layer)) :] if not part.isdigit())


@dataclass(frozen=True)
class Manifest:
    tensors: dict[str, TensorInfo]
    hidden_size: int = 0
    layers: int = 0
    vocabulary: int = 0
    max_positions: int | None = None
    source: str = ""
    revision: str | None = None
    trust_remote_code: bool = False
    needs_fp32: bool = False
    added_token_ids: list[int] = field(default_factory=list)  # the tokens that were added for the chat template

    @cached_property
    def trainable_tensors(self) -> list[TensorInfo]:
        """The trainable tensors, sorted by name. Top-k selection breaks ties in this order."""
        return [info for _, info in sorted(self.tensors.items()) if info.trainable]

    @cached_property
    def parameter_count(self) -> int:
        return sum(info.numel for info in self.trainable_tensors)

    def iter_blocks(self) -> Iterator[Block]:
        for info in self.trainable_tensors:
            yield from info.iter_blocks()

    def check_vocabulary(self, info: TensorInfo, row_count: int) -> None:
        """Raise UserError if `info` is the embedding or the head, and `row_count` is not the vocabulary size."""
        if info.layer is None and info.shape[:-1] == [self.vocabulary] and row_count != self.vocabulary:
            raise UserError(
                f"its vocabulary ({row_count} tokens) is {'larger' if row_count > self.vocabulary else 'smaller'} than "
                f"the base model's ({self.vocabulary}). Set `model` to a copy of the base model that has the same "
                "tokenizer and was resized with `resize_token_embeddings`, or remove the task's `checkpoint`"
            )

    def save(self, directory: Path) -> None:
        fields = asdict(self)
        if not self.added_token_ids:  # omitted, because every job's cache key includes this file's hash
            del fields["added_token_ids"]
        write_json(directory / MANIFEST_FILE, fields)

    @classmethod
    def load(cls, directory: Path) -> Self:
        stored = read_json(directory / MANIFEST_FILE)
        return cls(**{**stored, "tensors": {name: TensorInfo(**info) for name, info in stored["tensors"].items()}})
