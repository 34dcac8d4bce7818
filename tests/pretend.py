"""A pretend CUDA or MPS device.

    with pretend("cuda") as device:
        train_ssr2.main([..., "--device", "cuda"])
    device.steps[0].waits

The arithmetic is the CPU's. A storage that would be on the device carries a mark, so an op that mixes devices raises, and
whatever would make the host wait is counted. Kernels, their speed, CUDA graphs and NCCL are not modelled.
"""

import contextlib
import inspect
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ssr2_vlc import training
from ssr2_vlc.encoders.tower import Trunk

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
READ_BACK = {"nonzero", "_local_scalar_dense", "_unique2", "masked_select", "bincount", "equal", "_linalg_check_errors"}
STAGING_BYTES = 2**16  # CUDA uploads this much of unpinned memory without a wait


@dataclass
class Account:
    """What happened in one training step, or outside all of them."""

    waits: list[str] = field(default_factory=list)  # each with its cause and its line
    ops: Counter[str] = field(default_factory=Counter)
    text_trunk_calls: int = 0


def _marked(tensor: Tensor, mark: str = "on_device") -> bool:
    with torch._C.DisableTorchFunction():
        has_storage = tensor.layout == torch.strided
        return has_storage and getattr(tensor.untyped_storage(), mark, False)


def _mark(tensor: Tensor, mark: str = "on_device", value: bool = True) -> Tensor:
    with torch._C.DisableTorchFunction():
        setattr(tensor.untyped_storage(), mark, value)
    return tensor


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in _tensors(part)]
    return [nested] if isinstance(nested, Tensor) else []


class Device:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.steps: list[Account] = []
        self.outside = self.account = Account()
        self.attention_shapes: set[tuple[int, ...]] = set()  # from the first step on
        self.moving = False  # inside a copy between host and device
        self.inside_device_call = False  # where a tensor made from nothing is on the device too

    def wait(self, cause: str) -> None:
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
        file, line = next((file, line) for file, line in places if file != __file__ and "site-packages" not in file)
        self.account.waits.append(f"{cause} at {Path(file).name}:{line}")

    def move(self, tensor: Tensor, dtype: torch.dtype | None, non_blocking: bool) -> Tensor:
        """To the other side. MPS has no pinned memory, and its uploads are not counted."""
        uploading = not _marked(tensor)
        if not uploading:
            self.wait("a copy to the host")
        elif self.kind == "cuda" and not non_blocking:
            self.wait("a blocking upload")
        elif self.kind == "cuda" and tensor.nbytes > STAGING_BYTES and not _marked(tensor, "pinned"):
            self.wait("an upload from unpinned memory")
        self.moving = True
        try:
            return self.check_dtype(_mark(tensor.to(dtype or tensor.dtype, copy=True), value=uploading))
        finally:
            self.moving = False

    def check_dtype(self, tensor: Tensor) -> Tensor:
        if self.kind == "mps" and tensor.dtype == torch.float64 and _marked(tensor):
            raise TypeError("MPS has no float64")
        return tensor


class _Ops(TorchDispatchMode):
    """Sees every op, the backward pass's too."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def _check(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        operands = _tensors((args, kwargs))
        if name in INDEXING:
            if not _marked(args[0]):
                raise RuntimeError(f"{name}: a tensor on the host is indexed with, or given, one on the device")
            if any(not _marked(index) or index.dtype == torch.bool for index in _tensors(args[1])):
                self.device.wait("an index that is boolean or on the host")
            operands = _tensors(args[2:])
        if any(operand.ndim and not _marked(operand) for operand in operands) or kwargs.get("generator"):
            raise RuntimeError(f"{name} mixes devices")
        if name.startswith("scatter_reduce") and self.device.kind == "mps" and not args[0].is_floating_point():
            raise RuntimeError("before macOS 15, MPS cannot scatter_reduce integers")
        if name.startswith(("index_copy", "_embedding_bag")) and self.device.kind == "mps":
            raise RuntimeError(f"the oldest torch that we allow has no {name} on MPS")
        if name in READ_BACK:
            self.device.wait(name)
        if name.startswith("_scaled_dot_product") and self.device.steps:
            self.device.attention_shapes.add((*args[0].shape, args[1].shape[-2]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device, name, kwargs = self.device, func._schema.name.removeprefix("aten::"), kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = _tensors((args, kwargs))
            if name == "copy_" and not device.moving and _marked(args[0]) != _marked(args[1]):
                device.wait("a copy between host and device")
            on_device = any(map(_marked, inputs)) if inputs else device.inside_device_call
            if device.moving or name == "copy_" or not on_device:
                return func(*args, **kwargs)
            self._check(name, args, kwargs)
            device.account.ops[name] += 1
            result = func(*args, **kwargs)
            for tensor in _tensors(result):
                device.check_dtype(_mark(tensor))
            return result


class _Calls(TorchFunctionMode):
    """Sees the calls of torch's Python interface, where devices are named."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (self.device.kind if _marked(args[0]) else "cpu", args[0].dtype)
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if target and target.type == "meta":
            return tensor.to(target)
        if target and (target.type == self.device.kind) != _marked(tensor):
            return self.device.move(tensor, dtype, non_blocking)
        return tensor.to(dtype or tensor.dtype, copy=copy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device, name, kwargs = self.device, getattr(func, "__name__", ""), dict(kwargs or {})
        on_device = bool(args) and isinstance(args[0], Tensor) and _marked(args[0])
        if name == "__get__" and on_device:
            answers = {f"is_{kind}": kind == device.kind for kind in ("cpu", "cuda", "mps")}
            answers |= {"device": torch.device(device.kind, 0)}
            return answers[func.__self__.__name__] if func.__self__.__name__ in answers else func(*args)
        if name == "is_pinned":
            return _marked(args[0], "pinned")
        if func is Tensor.to:
            return self._to(*args, **kwargs)
        if on_device and name == "cpu":
            return device.move(args[0], None, non_blocking=False)
        if on_device and name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device cannot become a NumPy array")
        if on_device and name in ("tolist", "new_tensor"):
            device.wait(name)
        if name != "_parse_to" and kwargs.get("device") and torch.device(kwargs["device"]).type == device.kind:
            if name in ("tensor", "as_tensor") and device.kind == "cuda":
                device.wait(f"torch.{name} on the device")
            return device.check_dtype(_mark(func(*args, **kwargs | {"device": "cpu"})))

        outer, device.inside_device_call = device.inside_device_call, any(map(_marked, _tensors((args, kwargs))))
        try:
            return func(*args, **kwargs)
        finally:
            device.inside_device_call = outer


def _spies(device: Device) -> dict[str, Callable[..., Any]]:
    """A step runs from the start of an epoch's log, or from one entry of it, to the next entry."""
    start, add, trunk = training.LossLog.start, training.LossLog.add, Trunk.forward

    def begin_step() -> None:
        device.account = Account()
        device.steps.append(device.account)

    def starting(log: training.LossLog, *args: Any, **kwargs: Any) -> None:
        start(log, *args, **kwargs)
        begin_step()

    def adding(log: training.LossLog, terms: Any) -> None:
        last = len(log.history) + 1 == log.steps
        if last or (len(log.history) + 1) % training.CHECK_EVERY == 0:  # the log's own look at the losses
            device.account = device.outside
        add(log, terms)
        if not last:
            begin_step()

    def through_trunk(module: Trunk, inputs: Tensor, *args: Any) -> Tensor:
        device.account.text_trunk_calls += inputs.ndim == 2
        return trunk(module, inputs, *args)

    return {
        "ssr2_vlc.training.LossLog.start": starting,
        "ssr2_vlc.training.LossLog.add": adding,
        "ssr2_vlc.encoders.tower.Trunk.forward": through_trunk,
    }


@contextlib.contextmanager
def pretend(kind: str = "cuda", free_bytes: float = 23e9, bf16: bool = True) -> Iterator[Device]:
    device = Device(kind)
    empty, autocast, autocast_enabled = torch.empty, torch.autocast, torch.is_autocast_enabled

    # `with torch.device(…)` lists the functions that it redirects at its first use, and must not find our stand-in.
    with torch.device("meta"):
        torch.empty(0)

    def empty_or_pinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return _mark(empty(*args, **kwargs), "pinned", pin_memory)

    replaced: dict[str, Callable[..., Any]] = {
        "torch.empty": empty_or_pinned,
        "torch.autocast": lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs),
        "torch.is_autocast_enabled": lambda _="cpu": autocast_enabled("cpu"),
        "torch.get_device_module": lambda _: mock.Mock(get_rng_state=lambda _: torch.zeros(1)),
        "torch.accelerator.is_available": lambda: False,  # so that no thread pins a batch
        "ssr2_vlc.encoders.tower.Graphs": lambda function: function,
        "ssr2_vlc.system.workers": lambda: 2,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.is_bf16_supported": lambda including_emulation: bf16,
        "torch.cuda.mem_get_info": lambda _: (free_bytes, free_bytes),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*pin_memory")
        for target, replacement in (replaced | _spies(device)).items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(_Calls(device))
        stack.enter_context(_Ops(device))
        yield device
