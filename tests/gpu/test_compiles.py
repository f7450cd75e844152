import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"pick_rows", "normalise", "rope_and_cache", "multiply", "finish"}
KERNELS |= {"attend", "merge_segments", "sample"}


@pytest.mark.parametrize(
    ("capability", "dtype", "instruction"),
    [
        ("80", "bfloat16", "mma.sync"),
        ("90", "bfloat16", "wgmma.mma_async"),
        ("86", "float16", "mma.sync"),
    ],
)
def test_every_kernel_compiles_for_an_8b_llama(capability, dtype, instruction):
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), capability, dtype]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    variants = [json.loads(line) for line in run.stdout.splitlines()]
    assert {variant["name"] for variant in variants} == KERNELS
    assert all(variant["fits"] and variant["cubin"] for variant in variants)
    # Exactness needs one tensor-core instruction at every batch size, and one attention kernel.
    for variant in variants:
        if variant["name"] in ("multiply", "attend"):
            assert variant["instructions"] == [instruction, "cp.async"]
    assert sum(variant["name"] == "attend" for variant in variants) == 1
