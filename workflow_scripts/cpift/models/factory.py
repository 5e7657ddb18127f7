"""Create a job's runtime and model from its config."""

from pathlib import Path

from cpift.checkpoint.manifest import Manifest
from cpift.config.job_config import ComputeConfig
from cpift.config.training_job import TrainingJobConfig
from cpift.models.lora.model import LoraModel
from cpift.models.model import LoadedModel
from cpift.models.runtime import Runtime
from cpift.utils.job_context import JobContext


def start_runtime(manifest: Manifest, precision: str, job_context: JobContext, **kernel_options: bool) -> Runtime:
    """Initialise the runtime. `precision: auto` becomes fp32 for a model that degrades in bf16."""
    precision = "fp32" if precision == "auto" and manifest.needs_fp32 else precision
    return Runtime.initialize(
        job_context.cuda, precision, job_context.threads, oom_count=job_context.oom_count, **kernel_options
    )


def _create_runtime(base: Path, compute: ComputeConfig, job_context: JobContext) -> Runtime:
    kernel_options = {"cpu_kernels": compute.cpu_kernels, "gpu_kernels": compute.gpu_kernels}
    return start_runtime(Manifest.load(base), compute.precision, job_context, **kernel_options)


def allocate_inference_model(base: Path, compute: ComputeConfig, job_context: JobContext) -> LoadedModel:
    """Build the base model's architecture on the job's device, without loading its trainable weights."""
    return LoadedModel(base, _create_runtime(base, compute, job_context))


def allocate_training_model(base: Path, job_config: TrainingJobConfig, job_context: JobContext) -> LoadedModel:
    """Build a trainable model without loading its weights: a LoraModel if `job_config.lora` is set."""
    runtime = _create_runtime(base, job_config.compute, job_context)
    return (
        LoraModel(base, runtime, job_config.lora) if job_config.lora else LoadedModel(base, runtime, for_training=True)
    )
