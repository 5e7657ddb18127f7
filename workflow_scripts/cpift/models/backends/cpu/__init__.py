"""Numba kernels that replace torch's memory-bound CPU operators: attention, RMSNorm and AdamW.

`tests/unit/test_cpu.py` compares each kernel with a reference implementation in torch.
"""
