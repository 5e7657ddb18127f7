"""The variants of the method that a run builds: one per combination of swept values, plus the ablations.

A variant's files are under a path prefix such as `sweeps/percent-1/`, which is the `branch` wildcard in the rules. A
prefix names only the values that the result depends on, so variants share the results that they have in common.
"""

from dataclasses import dataclass
from itertools import product
from typing import Literal

from cpift.config.baselines import Ablation
from cpift.config.schema import Config

ResultKind = Literal["cores", "clusters", "backbone", "fused", "final"]


@dataclass(frozen=True)
class Variant:
    percent: float
    threshold: float
    omega: float | Literal["auto"]


class Variants:
    def __init__(self, config: Config) -> None:
        combinations = dict.fromkeys(product(config.core.percent, config.cluster.threshold, config.fusion.omega))
        self.all = [Variant(*values) for values in combinations]
        self.is_sweep = len(self.all) > 1
        self._is_staged = config.backbone_kind == "staged"
        # A layer-wise merge does not read a staged backbone.
        self._fusion_reads_staged_backbone = self._is_staged and not config.recipe.is_layerwise
        self._ablations = {
            self.get_ablation_prefix(name): kind for name, kind in config.get_baselines(Ablation).items()
        }
        self._depends_on: dict[ResultKind, tuple[str, ...]] = {
            "cores": ("percent",),
            "clusters": ("percent", "threshold"),
            "backbone": ("percent", "threshold") if self._is_staged else (),
            "fused": ("percent", "threshold", "omega") if self._fusion_reads_staged_backbone else ("percent", "omega"),
            "final": ("percent", "threshold", "omega"),
        }

    @staticmethod
    def get_ablation_prefix(name: str) -> str:
        return f".cpift/ablations/{name}/"

    def get_prefix(self, result: ResultKind, variant: Variant) -> str:
        """Return the path prefix of `result` for `variant`, or "" if all variants share that result."""
        labels = [f"{key}-{str(getattr(variant, key)).removesuffix('.0')}" for key in self._depends_on[result]]
        return f"sweeps/{'_'.join(labels)}/" if self.is_sweep and labels else ""

    def get_variant(self, prefix: str) -> Variant:
        """Return a variant that has the values in `prefix`. Without a sweep, return the only variant."""
        matches = (
            variant for variant in self.all for result in self._depends_on if self.get_prefix(result, variant) == prefix
        )
        return next(matches, self.all[0])

    def get_ablation(self, prefix: str) -> Ablation:
        return self._ablations.get(prefix, Ablation())

    def get_source_prefix(self, result: ResultKind, prefix: str) -> str:
        """Return the prefix from which a job under `prefix` reads `result`.

        An ablation reuses the main run's result unless the ablation changes it.
        """
        if prefix not in self._ablations:
            return self.get_prefix(result, self.get_variant(prefix))
        random_cores = self._ablations[prefix].random_cores
        is_rebuilt = {
            "cores": random_cores,
            "backbone": self._is_staged,
            "fused": random_cores or self._fusion_reads_staged_backbone,
        }
        return prefix if is_rebuilt.get(result) else ""

    def list_sweep_prefixes(self, result: ResultKind) -> list[str]:
        return sorted({self.get_prefix(result, variant) for variant in self.all})

    def list_ablation_prefixes(self, result: ResultKind) -> list[str]:
        return [prefix for prefix in self._ablations if self.get_source_prefix(result, prefix)]

    def list_all_prefixes(self, result: ResultKind) -> list[str]:
        return self.list_sweep_prefixes(result) + self.list_ablation_prefixes(result)

    def get_omega(self, prefix: str) -> float | Literal["auto", "chosen"]:
        """Return `fusion.omega` for `prefix`. An ablation in a sweep gets "chosen": the ω of the best variant."""
        return "chosen" if self.is_sweep and prefix in self._ablations else self.get_variant(prefix).omega
