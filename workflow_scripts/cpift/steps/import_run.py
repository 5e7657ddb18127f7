"""Copy the model, data and cores of the run that `extends` names. That run is not modified."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cpift.config import SPLITS, Config
from cpift.config.extension import SUPERSEDED_DIRECTORY, find_finished_data
from cpift.config.job_config import JobConfig, unhashed_field, zip_by_task
from cpift.config.model_sources import find_model_files
from cpift.errors import UserError
from cpift.utils.files import copy_result
from cpift.utils.job_context import JobContext
lazy from cpift.migrations import find_provenance_table


@dataclass(frozen=True, kw_only=True)
class ImportRunConfig(JobConfig):
    resource_class = "local"
    run_directory: Path = unhashed_field()
    tasks: list[str]
    trained: list[str]
    superseded: list[str]  # tasks that are dropped or retrained

    @classmethod
    def from_config(cls, config: Config) -> Self:
        run_directory, superseded = (
            Path(str(config.extends)).expanduser(),
            sorted(config.previous_run_tasks.keys() - config.inherited_tasks),
        )
        return cls(
            run_directory=run_directory,
            tasks=sorted(config.inherited_tasks),
            trained=config.replay_task_names,
            superseded=superseded,
        )

    def list_superseded_tables(self) -> list[Path]:
        """Return the training tables of dropped and retrained tasks, including those of runs extended earlier."""
        data_directory = find_finished_data(self.run_directory)
        inherited = sorted((data_directory / ".cpift/extended" / SUPERSEDED_DIRECTORY).glob("*.parquet"))
        return inherited + [data_directory / "data" / task / "train.parquet" for task in self.superseded]

    def get_user_files(self) -> dict[str, list[Path]]:
        names = [*(f"{split}.parquet" for split in SPLITS), "summary.json"]
        data_directory = find_finished_data(self.run_directory)
        tables = [data_directory / "data" / task / name for task in self.tasks for name in names]
        tables += [
            self.run_directory / kind / f"{task}.parquet" for task in self.trained for kind in ("cores", "deltas")
        ]
        tables += self.list_superseded_tables()
        if missing := [table for table in tables if not table.is_file()]:
            raise UserError(f"config: extends: {missing[0]} is missing. Rerun the extended run to rebuild it")
        models = {
            name: find_model_files("extends", str(self.run_directory / name)) for name in (".cpift/base", "final")
        }
        return {"tables": tables, **models}


def run(
    job_config: ImportRunConfig,
    context: JobContext,
    *,
    base: Path,
    backbone: Path,
    train: Sequence[Path] = (),
    held_out: Path,
    cores: Sequence[Path] = (),
    deltas: Sequence[Path] = (),
) -> None:
    run_directory, data_directory = job_config.run_directory, find_finished_data(job_config.run_directory)
    (held_out / SUPERSEDED_DIRECTORY).mkdir(parents=True)
    copies = {run_directory / ".cpift/base": base, run_directory / "final": backbone}
    for task, table in zip_by_task(job_config.tasks, train).items():
        (held_out / task).mkdir(parents=True)
        copies[data_directory / "data" / task / "train.parquet"] = table
        for name in ("validation.parquet", "test.parquet", "summary.json"):
            copies[data_directory / "data" / task / name] = held_out / task / name
        for split in ("validation", "test"):
            if provenance_table := find_provenance_table(data_directory / ".cpift/origins" / task / f"{split}.parquet"):
                copies[provenance_table] = held_out / task / f"{split}-origins.parquet"
    for kind, tables in (("cores", cores), ("deltas", deltas)):
        copies |= {
            run_directory / kind / f"{task}.parquet": target
            for task, target in zip_by_task(job_config.trained, tables).items()
        }
    copies |= {
        table: held_out / SUPERSEDED_DIRECTORY / f"{index}.parquet"
        for index, table in enumerate(job_config.list_superseded_tables())
    }
    for source, target in copies.items():
        copy_result(source, target)
