"""Validate a user's fine-tuned checkpoint against the base model, for use as a task's probe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, config_field, unhashed_field
from cpift.config.model_sources import find_model_files, is_local_source
from cpift.errors import UserError
from cpift.utils.job_context import JobContext
lazy from cpift.models.importing.user_checkpoint import import_user_checkpoint


@dataclass(frozen=True, kw_only=True)
class ImportCheckpointConfig(JobConfig):
    resource_class = "local"
    source: str = unhashed_field()
    config_key: str = unhashed_field()
    hub_id: str | None = config_field("checkpoint")

    @classmethod
    def from_config(cls, config: Config, task: str) -> Self:
        source = str(config.get_task(task).checkpoint)
        hub_id = None if is_local_source(source) else source
        return cls(source=source, config_key=f"{config.get_task_key(task)}.checkpoint", hub_id=hub_id)

    def get_user_files(self) -> dict[str, list[Path]]:
        return {"checkpoint": find_model_files(self.config_key, self.source)}


def run(job_config: ImportCheckpointConfig, context: JobContext, *, base: Path, model: Path) -> None:
    try:
        import_user_checkpoint(job_config.source, base, model)
    except UserError as error:
        raise UserError(
            f"checkpoint {job_config.source} is rejected: {str(error).rstrip('.')}. "
            "`checkpoint` must be a complete fine-tune or LoRA adapter of `model`."
        ) from None
