"""The registry of merge methods. To add one, write a module in cpift/merging and list it here."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class MergeMethodSpec:
    implementation: str  # "module:class" of a MergeMethod subclass, or of a LayerwiseMerge subclass
    options: tuple[str, ...] = ()  # the fields of MergeOptions that the method reads
    transplants_cores: bool = False  # true for a `fusion.method`, false for a baseline
    searches_scale: bool = True  # whether the scale is tuned on validation data; otherwise it is 1
    scales_sum: bool = False  # whether `baseline.scale` multiplies the sum of the deltas, not their mean
    is_layerwise: bool = False  # whether the method solves for the weights (on a GPU if present) and has no scale
    needs_calibration_data: bool = False  # whether the method runs the models on training rows


_define_layerwise_method = partial(
    MergeMethodSpec, options=("weights",), transplants_cores=True, searches_scale=False, is_layerwise=True
)

MERGE_METHODS = {
    "calibrated": _define_layerwise_method(
        "cpift.merging.layerwise.calibrated:CalibratedMerge", needs_calibration_data=True
    ),
    "regression": _define_layerwise_method("cpift.merging.layerwise.regression:RegressionMerge"),
    "slerp": MergeMethodSpec("cpift.merging.slerp:Slerp", ("epsilon", "weights"), transplants_cores=True),
    "average": MergeMethodSpec("cpift.merging.task_arithmetic:TaskArithmetic", searches_scale=False),
    "task_arithmetic": MergeMethodSpec("cpift.merging.task_arithmetic:TaskArithmetic", scales_sum=True),
    "ties": MergeMethodSpec("cpift.merging.ties:Ties", ("density",)),
    "dare": MergeMethodSpec("cpift.merging.dare:Dare", ("density", "seed"), scales_sum=True),
}
FUSION_METHODS = [name for name, method in MERGE_METHODS.items() if method.transplants_cores]
