"""What a checkpoint holds of a run in training, and the check that all of its parameters are being trained."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ssr2_vlc import system
from ssr2_vlc.encoders.tower import Block, PoolingHead, Trunk
from ssr2_vlc.storage import flatten, prefixed, section, unflatten
from ssr2_vlc.system import UserError


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


def own_weights(model: nn.Module) -> dict[str, Tensor]:
    """Its state, without the frozen weights of any trunk that it holds, which are loaded again by name."""
    trunks = tuple(f"{name}." for name, layer in model.named_modules() if isinstance(layer, Trunk))
    state = model.state_dict(keep_vars=True)
    return {name: x.detach() for name, x in state.items() if x.requires_grad or not name.startswith(trunks)}


class State:
    """The model, the optimiser, any `others` such as a scheduler, and torch's random state on the CPU and on the device."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None, others: Sequence[Stateful], device: torch.device
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.others = others
        self.device = device

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors, and facts that JSON can hold."""
        tensors = prefixed("model", own_weights(self.model)) | {"random.cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            tensors[f"random.{self.device.type}"] = torch.get_device_module(self.device).get_rng_state(self.device)
        facts = {
            "optimizer": flatten(self.optimizer.state_dict() if self.optimizer else {}, "optimizer", tensors),
            "others": flatten([other.state_dict() for other in self.others], "others", tensors),
        }
        return tensors, facts

    def restore(self, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        """Raises a RuntimeError or a ValueError if they do not fit."""
        weights = section(tensors, "model")
        if weights.keys() != own_weights(self.model).keys():
            raise RuntimeError("the layers differ")
        self.model.load_state_dict(weights, strict=False)
        if self.optimizer:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | unflatten(facts["optimizer"], tensors))
        for other, state in zip(self.others, unflatten(facts.get("others", []), tensors), strict=True):
            other.load_state_dict(state)

        random_states = section(tensors, "random")
        if "cpu" in random_states:
            torch.set_rng_state(random_states.pop("cpu"))
        if self.device.type in random_states:
            torch.get_device_module(self.device).set_rng_state(random_states[self.device.type], self.device)

    def check_scheduler(self) -> None:
        """A scheduler leaves this mark on its optimiser. One that no checkpoint holds would start again in a resumed run."""
        if self.optimizer and hasattr(self.optimizer.step, "_wrapped_by_lr_sched") and not self.others:
            raise UserError(
                "the optimiser has a scheduler that would not be resumed: call run.resume(model, optimizer, scheduler)"
            )


class GradientWatch:
    """Notes which of a model's trainable parameters get a gradient, from now until `report`."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        # A key's bias shifts all of a query's scores alike, so the last block's shortcut does not read it.
        no_effect = {layer.k.bias for layer in model.modules() if isinstance(layer, Block | PoolingHead)}
        self._names = {x: name for name, x in model.named_parameters() if x.requires_grad and x not in no_effect}
        if not self._names:
            raise UserError(
                "nothing is trained, since no parameter requires a gradient: give an --encoder-lr above 0, or --epochs 0"
            )
        self._reached: set[Tensor] = set()
        self._hooks = [x.register_post_accumulate_grad_hook(self._reached.add) for x in self._names]

    def report(self) -> None:
        for hook in self._hooks:
            hook.remove()
        optimised = {x for group in self._optimizer.param_groups for x in group["params"]}
        for passed, fault in [(self._reached, "got no gradient in the first epoch"), (optimised, "are not in the optimiser")]:
            if names := [name for x, name in self._names.items() if x not in passed]:
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                system.warn(f"these trainable parameters {fault}: {', '.join(names[:5])}{more}")
