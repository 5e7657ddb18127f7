"""The registry of the baselines and ablations that the config key `baselines` can list."""

from dataclasses import dataclass

from cpift.config.methods import MERGE_METHODS, MergeMethodSpec


@dataclass(frozen=True)
class TrainedBaseline:
    """Standard fine-tuning on as many tokens as all of CPI-FT's phases together."""

    recipe: str  # "module:function" that builds the training stages from BaselineInputs
    options: tuple[str, ...] = ()  # keys of the `baseline` section that the recipe reads, apart from hyperparameters
    extends: bool = False  # whether training continues from the model of the run in `extends`
    is_joint: bool = False  # whether all tasks are trained together, which reveals conflicts between tasks
    replays_samples: bool = False  # whether the loss has a KL term on the base model's samples


@dataclass(frozen=True)
class Ablation:
    """CPI-FT with one component changed. The default values describe the unchanged method."""

    random_cores: bool = False
    freezes: bool = True
    single_stage: bool = False


BaselineKind = TrainedBaseline | Ablation | MergeMethodSpec

BASELINES: dict[str, BaselineKind] = {
    "mixed": TrainedBaseline("cpift.training.baselines:build_mixed_stages", is_joint=True),
    "mixed_replay": TrainedBaseline(
        "cpift.training.baselines:build_mixed_replay_stages", ("replay_weight",), replays_samples=True
    ),
    "mixed_balanced": TrainedBaseline("cpift.training.baselines:build_balanced_stages"),
    "random_stages": TrainedBaseline("cpift.training.baselines:build_random_stages", ("groups",)),
    "manual_stages": TrainedBaseline("cpift.training.baselines:build_manual_stages", ("stages",)),
    "continued": TrainedBaseline("cpift.training.baselines:build_new_task_stages", extends=True),
    "continued_replay": TrainedBaseline("cpift.training.baselines:build_new_and_inherited_task_stages", extends=True),
    **{name: method for name, method in MERGE_METHODS.items() if not method.transplants_cores},
    "random_cores": Ablation(random_cores=True),
    "no_freezing": Ablation(freezes=False),
    "single_stage": Ablation(single_stage=True),
}
CONTINUED_BASELINES = [name for name, kind in BASELINES.items() if isinstance(kind, TrainedBaseline) and kind.extends]
