"""Matrix multiplication through the faster of torch's two CPU libraries, MKL and oneDNN."""

import torch
from torch import Tensor, nn

# For fp32, torch calls MKL. MKL does not use AVX-512 on AMD processors, but is faster than oneDNN with only AVX2.
ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def matmul_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    use_onednn = ONEDNN_IS_FASTER and weight.dtype == torch.float32 and x.is_cpu and x.numel()
    if weight.is_mkldnn or use_onednn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product
    return nn.functional.linear(x, weight, bias)
