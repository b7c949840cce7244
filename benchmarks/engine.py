"""Time the workloads through the public `LLM`, on random weights at real shapes."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from isotoken import LLM, SamplingParams

from . import peer
from .workloads import MODELS, WORKLOADS, requests


def start(model: str, deterministic: bool = True) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        capacity = {"max_num_seqs": 256, "max_num_batched_tokens": 16384}
        return LLM(folder, load_format="dummy", deterministic=deterministic, **capacity)


def seconds(llm: LLM, workload: str, run: int) -> float:
    prompts, fields = zip(*requests(workload, run), strict=True)
    params = [SamplingParams(**each) for each in fields]
    began = time.perf_counter()
    results = llm.generate(prompts, params)
    elapsed = time.perf_counter() - began
    assert [r.usage.completion_tokens for r in results] == [each["max_tokens"] for each in fields]
    assert not any(result.usage.cached_tokens for result in results)
    return elapsed


def main(
    model: str = "llama-8b",
    workload: Annotated[list[str] | None, typer.Option(help="All by default.")] = None,
    runs: int = 3,
    deterministic: bool = True,
) -> None:
    card, began = torch.cuda.get_device_name(), time.perf_counter()
    llm = start(model, deterministic)
    print(f"{model} on {card}, started in {time.perf_counter() - began:.1f} s")
    seconds(llm, "batch32", run=-1)  # start-up has compiled everything; this warms the clocks
    known = [times for (name, kind), times in peer.ENGINE.items() if name == model and kind in card]
    print(f"{'workload':12}{'seconds':>9}{'spread':>8}{'speed against vLLM':>20}{'invariant':>11}")
    ratios = []
    for name in workload or WORKLOADS:
        times = [seconds(llm, name, run) for run in range(runs)]
        median = statistics.median(times)
        line = f"{name:12}{median:9.3f}{(max(times) - min(times)) / median:8.1%}"
        for ordinary, invariant in known:
            column = list(WORKLOADS).index(name)
            ratios.append(ordinary[column] / median)
            line += f"{ratios[-1]:20.2f}{invariant[column] / median:11.2f}"
        print(line, flush=True)
    if ratios:
        print(
            f"geometric mean against vLLM's ordinary mode: {statistics.geometric_mean(ratios):.3f}"
        )
    free, total = torch.cuda.mem_get_info()
    print(f"GPU memory in use: {1 - free / total:.1%}")


if __name__ == "__main__":
    typer.run(main)
