"""Isolates inference and model construction from the caller's PyTorch settings, and restores them afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from latentmark.errors import LatentmarkError

_IMPORTING_PROCESS_ID = os.getpid()


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return `device` with its index filled in. None selects CUDA where it is available, and otherwise the CPU."""
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise LatentmarkError(f"the device {device!r} cannot be used: {error}") from error


@contextmanager
def inference_context(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and any default device, in this thread and for this block."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device_type in {"cpu", device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if os.getpid() != _IMPORTING_PROCESS_ID:  # OpenMP deadlocks after a fork, as its worker threads are gone
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def autocast_bfloat16(device: torch.device, *, enabled: bool) -> torch.autocast:
    """Return the mixed-precision context for training on `device`."""
    return torch.autocast(device.type, torch.bfloat16, enabled)


@contextmanager
def isolate_model_construction() -> Iterator[None]:
    """Leave inference mode, so that new parameters can be trained, and restore the CPU random state afterwards."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        yield


@contextmanager
def disable_torchscript() -> Iterator[None]:
    """Make the TorchScript decorators do nothing, to import a package that uses them. Newer PyTorch lacks them."""
    namespace = vars(torch.jit)
    names = ("script", "ignore")
    originals = {name: namespace[name] for name in names if name in namespace}
    namespace.update(dict.fromkeys(names, lambda function: function))
    try:
        yield
    finally:
        for name in names:
            del namespace[name]
        namespace.update(originals)
