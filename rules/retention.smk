from cpift.config.retention import SAMPLING_COST_TABLE
from cpift.steps.download import DownloadConfig
from cpift.steps.preprocess_retention import PreprocessRetentionConfig
from cpift.steps.sample_base import SampleBaseConfig

if isinstance(RETENTION_SOURCE, HubSource):

    rule download_retention:
        """Download the Hub dataset in `retention.data`, on the submit host."""
        input:
            job_spec=declare_job_spec("download_retention", DownloadConfig.for_retention),
        output:
            files=directory(get_result_path(".cpift/retention-download")),
        log:
            get_log_path("download_retention"),
        localrule: True
        conda:
            CONDA_ENVIRONMENT
        resources:
            **rule_resources.build_resources(DownloadConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(DownloadConfig),
        shell:
            RUN_STEP


if RETENTION_SOURCE:

    rule prepare_retention:
        """Tokenize a sample of `retention.data`."""
        input:
            base=BASE_MODEL,
            download=rules.download_retention.output.files if isinstance(RETENTION_SOURCE, HubSource) else [],
            job_spec=declare_job_spec("prepare_retention", PreprocessRetentionConfig.from_config),
        output:
            table=RETENTION_DATA,
        log:
            get_log_path("prepare_retention"),
        conda:
            CONDA_ENVIRONMENT
        threads: rule_resources.estimate_threads()
        resources:
            **rule_resources.build_resources(PreprocessRetentionConfig),
            gpu=0,
        params:
            launch=rule_resources.bind_launch_command(PreprocessRetentionConfig),
        shell:
            RUN_STEP


rule sample_base:
    """Have the base model write the samples that retention fits and that drift is measured on."""
    input:
        base=BASE_MODEL,
        user_data=RETENTION_DATA,
        job_spec=declare_job_spec("sample_base", SampleBaseConfig.from_config),
        preflight_marker=depend_on_preflight("sample_base"),
    output:
        samples=directory(BASE_SAMPLES),
        cost=get_result_path(SAMPLING_COST_TABLE),
    log:
        get_log_path("sample_base"),
    conda:
        CONDA_ENVIRONMENT
    threads: rule_resources.estimate_threads()
    resources:
        **rule_resources.build_resources(SampleBaseConfig),
        gpu=rule_resources.estimate_gpus,
    params:
        launch=rule_resources.bind_launch_command(SampleBaseConfig),
    shell:
        RUN_STEP
