"""What can be learnt about the Triton kernels with no GPU. Each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

SUPPORT = Path(__file__).parents[1] / "support"


def run(script, argument, **environment):
    command = [sys.executable, SUPPORT / script, argument]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9),
    reason="older interpreters lack a fused multiply-add",
)
@pytest.mark.parametrize("check", ["layers", "attention", "sampler"])
def test_interpreted_kernels_agree_with_the_cpu(check):
    run("interpret_kernels.py", check, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles(architecture):
    compiled = set(run("compile_kernels.py", architecture).split())
    assert {"_product", "_attend", "_merge_parts", "_scan", "cut", "_epilogue"} <= compiled
    assert ("_attend_whole" in compiled) == (architecture == "90")


@pytest.mark.parametrize("architecture", ["86", "89", "100", "120"])
def test_each_mode_has_a_tile_that_compiles_and_fits_shared_memory(architecture):
    compiled = run("compile_kernels.py", architecture).split()
    assert compiled.count("_attend") == 6
    assert compiled.count("_product") == 4
