"""What decides the bits of arithmetic that is not portable."""

import platform

import torch


def host_libraries() -> str:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor}, torch {torch.__version__}"


def gpu_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_libraries(device: torch.device) -> str:
    import triton

    return (
        f"sm_{gpu_capability(device)}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, Triton {triton.__version__}"
    )
