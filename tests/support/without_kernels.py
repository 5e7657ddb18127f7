"""A pytest plugin (`-p without_kernels`) that simulates a CPU without AVX2, where importing a kernel fails."""

import sys


def pytest_configure():
    import torch  # Imported late, so that conftest.py sets the thread count first.

    torch.cpu._is_avx2_supported = lambda: False
    sys.modules["cpift.models.backends.cpu"] = None
