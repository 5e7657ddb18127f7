"""Import the base model or an external model from the Hub or from a local path."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cpift.config import Config
from cpift.config.job_config import JobConfig, config_field, optional_config_field, unhashed_field
from cpift.config.model_sources import find_model_files, is_local_source
from cpift.config.tasks import ExternalModel
from cpift.data.chat.builtin_templates import BUILTIN_TEMPLATES
from cpift.errors import UserError
from cpift.utils.job_context import JobContext
lazy from cpift.checkpoint.manifest import Manifest
lazy from cpift.models.importing.base_model import import_base_model


@dataclass(frozen=True, kw_only=True)
class ImportModelConfig(JobConfig):
    version = 2
    resource_class = "local"
    source: str = unhashed_field()
    hub_id: str | None = config_field("model")  # None for a local model, which is identified by its files
    revision: str | None
    chat_template: str | None
    template_file: Path | None = unhashed_field()
    trust_remote_code: bool
    adds_tokens: bool | None = optional_config_field("adds the template's tokens")
    section: str = unhashed_field(default="")  # prefix of the config keys in error messages

    @classmethod
    def from_config(cls, model_config: Config | ExternalModel, section: str = "") -> Self:
        template = model_config.chat_template
        template_file = Path(template).expanduser() if template and "{" not in template else None
        if template_file and not template_file.is_file():
            if template not in BUILTIN_TEMPLATES:
                raise UserError(
                    f"config: {section}chat_template: no file at {template!r}. Correct the path, or name a built-in "
                    f"template: {', '.join(BUILTIN_TEMPLATES)}"
                )
            template_file = None
        # An external model is not trained, and an existing fine-tune must have the base model's vocabulary.
        can_add_tokens = isinstance(model_config, Config) and not any(task.checkpoint for task in model_config.tasks)
        return cls(
            source=model_config.model,
            hub_id=None if is_local_source(model_config.model) else model_config.model,
            revision=model_config.revision,
            chat_template=None if template_file else template,
            template_file=template_file,
            trust_remote_code=model_config.trust_remote_code,
            adds_tokens=True if template and can_add_tokens else None,
            section=section,
        )

    @classmethod
    def for_compared_model(cls, config: Config, model: str) -> Self:
        index = [compared.name for compared in config.compare].index(model)
        return cls.from_config(config.compare[index], f"compare[{index}].")

    def get_user_files(self) -> dict[str, list[Path]]:
        template = [self.template_file] if self.template_file else []
        return {"model": find_model_files(f"{self.section}model", self.source), "chat_template": template}


def run(job_config: ImportModelConfig, context: JobContext, *, base: Path) -> None:
    template_file = job_config.template_file
    template = template_file.read_text(encoding="utf-8-sig") if template_file else job_config.chat_template
    try:
        import_base_model(
            job_config.source,
            job_config.revision,
            template,
            job_config.trust_remote_code,
            base,
            bool(job_config.adds_tokens),
        )
    except UserError as error:
        raise UserError(f"{job_config.section}model: {error}") from None
    if not job_config.hub_id:  # omit a local model's path, so that moving the model invalidates no later job
        replace(Manifest.load(base), source="the local model").save(base)
