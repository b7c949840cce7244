"""Where the GPU's time goes in a workload: each kernel's share, and the gaps between them."""

import typer
from torch.profiler import ProfilerActivity, profile

from isotoken import LLM

from .engine import seconds, start


def report(llm: LLM, workload: str, kernels: int = 14) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        wall = seconds(llm, workload, run=-2)
    events = sorted(
        (event.start_ns() + event.duration_ns(), event.start_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type().name == "CUDA"
    )
    totals: dict[str, list[int]] = {}
    last_end = 0
    for end, began, name in events:  # a chained kernel starts early, and waits for the last
        totals.setdefault(name, []).append(end - max(began, last_end))
        last_end = end
    busy = sum(map(sum, totals.values())) / 1e9
    print(f"{workload}: {wall:.3f} s under the profiler, {busy:.3f} s of it in kernels")
    for name, times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:kernels]:
        total = sum(times) / 1e9
        print(
            f"  {name[:44]:44}{total:8.3f} s{len(times):8} calls{total / len(times) * 1e6:9.1f} us"
        )


def main(workloads: list[str], model: str = "llama-8b") -> None:
    llm = start(model)
    for workload in workloads:
        report(llm, workload)


if __name__ == "__main__":
    typer.run(main)
