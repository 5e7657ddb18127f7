"""Data-free layer-wise merging by ridge regression.

A linear layer's gradient lies in the span of its inputs. So for a task's delta Δ = probe − origin, ΔᵀΔ / ‖Δ‖²
approximates the Gram matrix of that task's inputs, up to scale.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from cpift.merging.layerwise.base import LayerwiseMerge, apply_solution
from cpift.merging.layerwise.layer_weights import Weights
from cpift.merging.layerwise.linear_discovery import LinearLayerInfo
from cpift.merging.layerwise.ridge_solver import RidgeProblem

RIDGE = 0.01
# Higher, because a tied head is also the input embedding, and without data no layer can compensate for changing it.
TIED_HEAD_RIDGE = 1.0


class RegressionMerge(LayerwiseMerge):
    def compute_token_weights(self, task: str, name: str, probe_embedding: Tensor) -> Tensor:
        """Weight each embedding row by the squared norm of the change that the probe of `task` made to it."""
        delta = probe_embedding - self.layer_weights[-1].read_weights(self.inputs.backbone)[name]
        return self.task_weights[task] * (delta.square().sum(1, keepdim=True) + 1e-20)

    def prepare_inputs(self, non_layer_weights: Weights) -> None:
        """Fit the output head if it is tied to the embedding."""
        if head := self.tied_head:
            self._fit_linear_layers(
                -1, [[head]], non_layer_weights, self.read_frozen_masks(self.layer_weights[-1]), TIED_HEAD_RIDGE
            )

    def fit_layer(
        self, layer_index: int, groups: Sequence[Sequence[LinearLayerInfo]], fused: Weights, frozen_masks: Weights
    ) -> None:
        self._fit_linear_layers(layer_index, groups, fused, frozen_masks, RIDGE)

    def _fit_linear_layers(
        self,
        layer_index: int,
        groups: Sequence[Sequence[LinearLayerInfo]],
        fused: Weights,
        frozen_masks: Weights,
        ridge: float,
    ) -> None:
        """Fit each matrix W in `groups` in place to minimize Σᵢ wᵢ·‖(W − probeᵢ)·Δᵢᵀ‖² / ‖Δᵢ‖² plus a ridge penalty."""
        origin = self.layer_weights[layer_index].read_weights(self.inputs.backbone)
        problems = {
            (linear, expert): RidgeProblem.for_matrix(matrix)
            for group in groups
            for linear in group
            for expert, matrix in enumerate(linear.get_matrices(fused))
        }
        for task in self.probes:
            probe = self.get_probe_weights(task, layer_index)
            for (linear, expert), problem in problems.items():
                fused_matrix, origin_matrix, probe_matrix = (
                    linear.get_matrices(weights)[expert] for weights in (fused, origin, probe)
                )
                if (delta := probe_matrix - origin_matrix).any():
                    delta /= delta.norm()
                    problem.add_covariance(self.task_weights[task] * (delta.T @ delta), probe_matrix - fused_matrix)
        for (linear, expert), problem in problems.items():
            apply_solution(problem, [linear], expert, fused, frozen_masks, ridge)

    def propagate_layer(self, layer_index: int, fused: Weights) -> Mapping[str, float]:
        return {}
