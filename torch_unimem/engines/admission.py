"""Picks one GPU of a kind, and opens its engine if nothing stands in the way."""

import os

import torch

from torch_unimem import _C
from torch_unimem._base import torch_internals
from torch_unimem.engines.gpus import GPUS, Obstacle
from torch_unimem.engines.verdicts import Facts, survey, verdict_on

_UNCHECKED = "To use the engine all the same, set TORCH_UNIMEM_SELF_CHECK=0"


def gpu_index(name: str, gpus: list[Facts], device_index: int = -1) -> int:
    """Return the GPU for this process, which works on the unimem device `device_index`."""
    if (
        name == "cuda"
        and torch.cuda.is_initialized()
        and (named := torch_internals.current_cuda_index())
    ):
        return int(named)
    rank = os.environ.get("LOCAL_RANK", "")
    turn = _C.resolve_index(device_index) or (int(rank) if rank.isdecimal() else 0)
    fit = [index for index, gpu in enumerate(gpus) if gpu.unified] or range(len(gpus))
    return fit[turn % len(fit)]


def driver_obstacle(step: str, error: Exception) -> Obstacle:
    """Return an error of the driver as an obstacle."""
    words = str(error).strip().partition("\n")[0]
    return Obstacle(step, words, "Check that torch alone can use the GPU, and update its driver")


def _unfit(name: str, gpu: Facts, may_hold_results: bool) -> Obstacle | None:
    if not gpu.integrated and may_hold_results and name != "mps":
        return None
    if not gpu.unified:
        words = "the GPU has memory of its own and no coherent link"
        remedy = f"TORCH_UNIMEM_ENGINE={name} forces it, and every access then crosses PCIe"
        if not may_hold_results:
            remedy = f'With placement="auto" it is used. As it is, {remedy}'
        return Obstacle("its memory", words, remedy, expected=True)
    if not gpu.maps_host_memory:
        remedy = "Update the driver; Intel's can from release 25.44"
        return Obstacle("its memory", "the driver cannot map host memory", remedy)
    return None


def failed_check(name: str, index: int, driver_version: str) -> Obstacle | None:
    """Return the step at which a GPU fails its self-check, or None."""
    verdict = verdict_on(name, index, driver_version)
    if verdict.failure is None:
        return None
    remedy = f"Update torch and the GPU's driver, or report this. {_UNCHECKED}"
    return Obstacle(f"self-check, {verdict.step}", verdict.failure, remedy)


def admit(
    name: str, named: bool, checked: bool, may_hold_results: bool, device_index: int = -1
) -> _C.Engine | Obstacle:
    """Return the engine or the first obstacle. One that the user `named` meets fewer."""
    kind = GPUS[name]
    fault = None if named or not kind.is_built() else kind.known_fault()
    if obstacle := fault or kind.missing():
        return obstacle
    step = "asking the driver"
    try:
        gpus = survey(name)
        index = gpu_index(name, gpus, device_index)
        version = gpus[index].driver_version
        if not named and (obstacle := _unfit(name, gpus[index], may_hold_results)):
            return obstacle
        if checked and (obstacle := failed_check(name, index, version)):
            return obstacle
        step = "opening the GPU"
        engine = kind.open(index)
        if engine.facts.driver_version != version:  # What was on disk is stale.
            version = survey(name, fresh=True)[index].driver_version
            if checked and (obstacle := failed_check(name, index, version)):
                return obstacle
        if checked and verdict_on(name, index, version).finds_host_memory_slow:
            engine.prefer_own_memory()
        return engine
    except RuntimeError as error:
        return driver_obstacle(step, error)
