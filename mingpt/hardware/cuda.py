"""Which NVIDIA cards this build of PyTorch can use, and why it cannot use the others."""

import os
import shutil

import torch


def has_kernels(index: int) -> bool:
    """PyTorch calls a card available even if it was compiled for other architectures only."""
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or not architectures:
        return True
    major, minor = torch.cuda.get_device_capability(index)
    return any(_runs_on(architecture, 10 * major + minor) for architecture in architectures)


def _runs_on(architecture: str, capability: int) -> bool:
    """Machine code (sm_80) runs on the rest of its generation, and PTX on all later cards."""
    kind, version = architecture.split("_")[:2]
    oldest = int(version.rstrip("af"))
    if version.endswith("a"):  # uses instructions that only this one architecture has
        return capability == oldest
    if kind == "compute" and version.isdigit():
        return capability >= oldest
    return capability >= oldest and capability // 10 == oldest // 10


def why_unusable(index: int = 0) -> str:
    """The cause and its fix, or "" if the card works, is absent or was hidden on purpose."""
    build = f"PyTorch {torch.__version__}"
    if torch.cuda.is_available():
        if index >= torch.cuda.device_count() or has_kernels(index):
            return ""
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name(index)} (sm_{major}"
            f"{minor}), only for {' '.join(torch.cuda.get_arch_list())}. Install a build that has."
        )
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    if not torch.backends.cuda.is_built():
        return f"{build} was built without CUDA. Install a build with it."
    try:
        torch.cuda.init()
    except RuntimeError as error:  # it names the cause, such as a driver that is too old
        return f"{build} could not start CUDA: {error}"
    return ""
