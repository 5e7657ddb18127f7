"""The result of consolidation, which is stored in the metadata file of the model's directory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.migrations import migrate_consolidation_result
from cpift.utils.files import read_json

METADATA_FILE = "cpift.json"


@dataclass(frozen=True)
class ConsolidationResult:
    """The stages and validation metrics of a consolidation. The field names are stored on disk.

    Errors and losses are means over tasks. The final model is whichever of the consolidated model and the backbone has
    the lower validation error.
    """

    stages: list[list[str]]  # the task names of each stage
    rolled_back: list[int]  # stage numbers, from 1
    error: float
    loss: float
    backbone_error: float | None = None  # None if the backbone is not a candidate for the final model
    backbone_loss: float | None = None

    @property
    def final_error(self) -> float:
        return self.error if self.backbone_error is None else min(self.error, self.backbone_error)

    @property
    def is_backbone(self) -> bool:
        """Whether the final model is the backbone, because consolidation ended with a higher validation error."""
        return self.final_error < self.error

    @property
    def final_loss(self) -> float | None:
        return self.backbone_loss if self.is_backbone else self.loss

    def describe_rollbacks(self) -> Iterator[str]:
        """Yield a sentence if stages were rolled back, and one if the final model fell back to the backbone."""
        if self.rolled_back:
            stage_numbers = ", ".join(map(str, self.rolled_back))
            stage_count = len(self.stages)
            yield f"Consolidation stages rolled back for raising validation error: {stage_numbers} (of {stage_count})."
        if self.is_backbone:
            yield (
                f"The final model is the backbone: fusion and consolidation ended at a validation error of "
                f"{self.error:.4f}, against the backbone's {self.backbone_error:.4f}."
            )

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**migrate_consolidation_result(read_json(directory / METADATA_FILE)["outcome"]))
