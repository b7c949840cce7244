"""What can be learnt about the Triton kernels with no GPU. Each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

OLDEST = "3.6.0"
OF_OUR_TORCH = "3.7.1"  # which the CUDA build of the Makefile's torch brings
SUPPORT = Path(__file__).parents[1] / "support"


def compiled_for(architecture, version):
    """With that Triton if .ci/run has put it in build/, and else with the one that is installed."""
    folders = [SUPPORT.parents[1] / "build" / f"triton-{version}", os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, folders)))
    return run("compile_kernels.py", architecture, PYTHONPATH=path).split()


def run(script, argument, **environment):
    command = [sys.executable, SUPPORT / script, argument]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("architecture", "version"), [("80", OF_OUR_TORCH), ("90", OLDEST), ("90", "newest")]
)
def test_every_kernel_compiles(architecture, version):
    compiled = set(compiled_for(architecture, version))
    assert {"_product", "_attend", "_merge_parts", "_scan", "cut", "_epilogue"} <= compiled
    assert {"_general_product", "_route", "_combine", "_quantise", "walk"} <= compiled
    hoppers = {"_attend_whole", "_attend_lone", "packed_product", "streamed_product"}
    hoppers.add("product_after_norm")
    assert (hoppers <= compiled) == (architecture == "90")


@pytest.mark.parametrize("architecture", ["86", "89", "100", "120"])
def test_each_mode_has_a_tile_that_compiles_and_fits_shared_memory(architecture):
    compiled = compiled_for(architecture, OF_OUR_TORCH)
    assert compiled.count("_attend") == 6
    assert compiled.count("_product") == 4


@pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9),
    reason="older interpreters lack a fused multiply-add",
)
@pytest.mark.parametrize("check", ["layers", "attention", "sampler"])
def test_interpreted_kernels_agree_with_the_cpu(check):
    run("interpret_kernels.py", check, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
