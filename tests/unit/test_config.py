import re
from pkgutil import resolve_name

import pytest
import yaml

from cpift.config import Config, parse_config
from cpift.config.baselines import BASELINES, TrainedBaseline
from cpift.config.methods import MERGE_METHODS
from cpift.config.metrics import METRICS
from cpift.config.section import Section
from cpift.errors import UserError
from cpift.steps.baseline import BaselineConfig
from cpift.steps.consolidate import ConsolidateConfig
from cpift.steps.layerwise_merge import LayerwiseMergeConfig
from cpift.steps.search_scale import SearchScaleConfig
from running import REPOSITORY

TASK = {"name": "a", "train": "a.jsonl"}


def build_config(**keys):
    return parse_config({"model": "m", "tasks": [TASK], **keys})


def test_scientific_notation_that_yaml_parses_as_a_string_becomes_a_float():
    parsed = build_config(
        **yaml.safe_load("{train: {learning_rate: 3e-5}, fusion: {epsilon: 1e-4, omega: '2'}, probe: }")
    )
    assert (parsed.get_hyperparameters("probe").learning_rate, parsed.fusion.epsilon, parsed.fusion.omega) == (
        3e-5,
        1e-4,
        [2.0],
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": {"learning_rat": 1}}, "train: unknown key 'learning_rat'; the nearest valid key is 'learning_rate'"),
        ({"Seed": 1}, "unknown key 'Seed'; the nearest valid key is 'seed'"),
        ({"tasks": [TASK | {"tset": "x"}]}, "tasks[0]: unknown key 'tset'; the nearest valid key is 'test'"),
        ({"tasks": [TASK | {"train": {"hub": "x", "splt": "y"}}]}, "tasks[0].train: unknown key 'splt'"),
        ({"tasks": [{"train": "x"}]}, "tasks[0].name: Field required"),
        ({"tasks": [{"name": "a"}]}, "tasks[0]: `train` is required"),
        ({"tasks": [TASK, TASK | {"name": "A"}]}, "is used twice"),
        ({"tasks": [TASK | {"prompt": "{q}"}]}, "`prompt` goes together with"),
        ({"tasks": [TASK | {"metric": "bleu"}]}, "tasks[0].metric: unknown metric"),
        ({"tasks": [TASK | {"metric": "judge"}]}, "evaluation.judge: required"),
        ({"tasks": [TASK, {"name": "b", "checkpoint": "x"}]}, "backbone.kind: set `base` or `staged`"),
        ({"fusion": {"method": "calibrated", "omega": 1}}, "fusion.omega: only `method: slerp` has one"),
        ({"core": {"percent": 101}}, "core.percent: Input should be less than or equal to 100"),
        ({"core": {"percent": [1, 0]}}, "core.percent[1]: Input should be greater than 0"),
        ({"train": {"learning_rate": "fast"}}, "train.learning_rate: Input should be a valid number"),
        ({"train": {"epochs": True}}, "train.epochs: should be a number"),
        ({"baselines": ["tie"]}, "baselines[0]: 'tie' is none of mixed, "),
        ({"qlora": True}, "unknown key 'qlora'; low-rank training is set at the top"),
        ({"lora": {"quantize": "8bit"}}, "lora.quantize"),
        ({"learning_rate": 1}, "unknown key 'learning_rate'; it belongs under 'train'"),
        ({"core": {"xyz": 1}}, "unknown key 'xyz'; the valid keys here are percent"),
        ({"baselines": ["manual_stages"]}, "baseline.stages: manual_stages needs"),
        ({"cluster": {"order": ["z"]}}, "cluster.order: 'z' is not a trained task"),
        *(({"tasks": [TASK | {"name": n}]}, "cannot name a file") for n in ("../x", "a/b", "$(id)", "a{b}", "-a", "")),
    ],
)
def test_an_invalid_config_is_rejected_in_one_line_that_names_the_key(keys, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        build_config(**keys)
    assert "\n" not in str(error.value)


def test_phases_derive_from_train_and_explicit_keys_override():
    parsed = build_config(
        train={"learning_rate": 1e-3, "epochs": 3}, backbone={"epochs": 2}, consolidation={"learning_rate": 1e-5}
    )
    phases = [parsed.get_hyperparameters(name) for name in ("backbone", "probe", "consolidation")]
    assert [(phase.learning_rate * phase.rate_factor, phase.epochs) for phase in phases] == [
        (1e-3, 2),
        (0.05 * 1e-3, 0.08 * 3),
        (1e-5, 1),
    ]
    assert build_config(tasks=[{"name": "a", "checkpoint": "x"}]).backbone_kind == "base"


def test_baselines_and_the_papers_recipe_average_the_loss_over_tokens_by_default():
    def get_loss_reductions(**keys):
        return [
            build_config(**keys).get_hyperparameters(phase).loss_over
            for phase in ("backbone", "probe", "consolidation", "baseline")
        ]

    assert get_loss_reductions() == ["sqrt_tokens", "examples", "examples", "tokens"]
    assert get_loss_reductions(backbone={"kind": "staged"}, fusion={"omega": 0.5}) == ["tokens"] * 4
    assert get_loss_reductions(train={"loss_over": "examples"}, probe={"loss_over": "tokens"})[1::2] == [
        "tokens",
        "examples",
    ]


@pytest.mark.parametrize(
    ("keys", "method"),
    [
        ({}, "calibrated"),
        ({"fusion": {"omega": "auto"}}, "slerp"),
        ({"tasks": [TASK | {"checkpoint": "x"}, {"name": "b", "checkpoint": "y"}]}, "regression"),
    ],
)
def test_the_fusion_method_is_inferred_from_the_config(keys, method):
    assert build_config(**keys).fusion_method == method


def test_every_key_is_documented():
    manual = (REPOSITORY / "config/README.md").read_text()

    def list_keys(section):
        return {*section.model_fields, *(key for child in section.__subclasses__() for key in list_keys(child))}

    assert set(Config.model_fields) < list_keys(Section)
    assert [key for key in list_keys(Section) if not re.search(rf"[`.{{ ]{key}[`:.]", manual)] == []


def test_the_conda_environment_pins_the_same_versions_as_requirements():
    pins = [line for line in (REPOSITORY / "envs/requirements.txt").read_text().splitlines() if "==" in line]
    conda = yaml.safe_load((REPOSITORY / "envs/cpift.yaml").read_text())["dependencies"][-1]["pip"]
    assert conda == [pin for pin in pins if not pin.startswith("snakemake")]


def test_a_judges_url_is_stored_without_credentials():
    judge = build_config(evaluation={"judge": {"url": "https://me:pw@host:8/v1?key=k", "model": "j"}}).evaluation.judge
    assert judge.remove_secrets().url == "https://host:8/v1"
    with pytest.raises(UserError) as error:
        build_config(evaluation={"judge": {"url": "htps://me:hunter2@host", "model": "j"}})
    assert "hunter2" not in str(error.value)


def test_every_registry_entry_resolves_to_a_callable():
    import_paths = [kind.implementation for kind in (*MERGE_METHODS.values(), *METRICS.values())]
    import_paths += [kind.recipe for kind in BASELINES.values() if isinstance(kind, TrainedBaseline)]
    assert all(callable(resolve_name(name)) for name in import_paths)


@pytest.mark.parametrize(
    ("build_job_config", "change"),
    [
        (lambda config: SearchScaleConfig.for_baseline(config, "dare"), {"baseline": {"density": 0.5}}),
        (lambda config: SearchScaleConfig.for_baseline(config, "ties"), {"precision": "fp32"}),
        (lambda config: SearchScaleConfig.for_fusion(config, ""), {"seed": 1}),
        (lambda config: LayerwiseMergeConfig.from_config(config, ""), {"fusion": {"examples": 8}}),
        (lambda config: BaselineConfig.from_config(config, "mixed"), {"fusion": {"examples": 8}}),
        (lambda config: SearchScaleConfig.for_fusion(config, ""), {"fusion": {"epsilon": 0.1}}),
        (lambda config: ConsolidateConfig.from_config(config, ""), {"evaluation": {"max_validation_examples": 3}}),
        (lambda config: ConsolidateConfig.from_config(config, ""), {"cpu_kernels": False}),
        (lambda config: BaselineConfig.from_config(config, "mixed"), {"probe": {"epochs": 3}}),
        (lambda config: BaselineConfig.from_config(config, "mixed"), {"backbone": {"balance": 1}}),
        (lambda config: BaselineConfig.from_config(config, "mixed"), {"precision": "fp32"}),
    ],
)
def test_a_nested_config_key_changes_the_cache_key(build_job_config, change):
    assert (
        build_job_config(build_config(baselines=["mixed"])).get_cache_key_fields()
        != build_job_config(build_config(baselines=["mixed"], **change)).get_cache_key_fields()
    )
