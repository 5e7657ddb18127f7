"""Loads the tokenizer of an imported model."""

import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from cpift.utils.imports import block_imports


@lru_cache(maxsize=1)
def load_tokenizer(base: Path, trust_remote_code: bool) -> Any:
    """Load and cache the tokenizer in the model directory `base`.

    Avoid importing torch unless `trust_remote_code` is set.
    """
    if "torch" not in sys.modules:
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # Suppress the warning that torch is not installed.
    with block_imports() if trust_remote_code else block_imports("torch"):
        from transformers import AutoTokenizer
    return AutoTokenizer.from_pretrained(base, trust_remote_code=trust_remote_code)
