# CPI-FT: backbone, probes, cores, clusters, fusion, consolidation, evaluation.
#
# In the rule files, `get_result_path("x")` is the file x in the config's `output`. A `job_spec` is a JSON file with the
# job's config and paths. RUN_STEP runs the module in cpift.steps that defines the job's config class.
# docs/development.md describes the cache, and how to add a rule.

import sys
from pathlib import Path

from snakemake.utils import min_version

min_version("9.27")
WORKFLOW_DIRECTORY = Path(str(workflow.current_basedir))
sys.path.insert(0, str(WORKFLOW_DIRECTORY / "workflow_scripts"))

# Default to the working directory's config, or else the demo's. Skip both if the user passes one, as they would merge.
if not workflow.overwrite_configfiles and "tasks" not in config:
    project_config = Path("config/config.yaml")

    configfile: str(project_config if project_config.exists() else WORKFLOW_DIRECTORY / project_config)


include: "rules/common.smk"
include: "rules/model.smk"
include: "rules/data.smk"
include: "rules/retention.smk"
include: "rules/learning_rate.smk"
include: "rules/backbone.smk"
include: "rules/probes.smk"
include: "rules/cores.smk"
include: "rules/fusion.smk"
include: "rules/consolidation.smk"
include: "rules/baselines.smk"
include: "rules/evaluation.smk"
include: "rules/benchmarks.smk"
include: "rules/comparison.smk"
include: "rules/targets.smk"


rule all:
    """Build the report, or only the model comparison if no task is trained."""
    input:
        rules.report.output.page if CONFIG.train_task_names else rules.compare.output.verdict,
        BENCHMARK_TABLE,
