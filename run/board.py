"""Live curves for TensorBoard."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .storage import RunError


class Board:
    """With no folder, it writes nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self.writer: Any = None
        if folder:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(str(folder), flush_secs=5)

    @staticmethod
    def check_installed() -> None:
        if not importlib.util.find_spec("tensorboard"):
            raise RunError("--tensorboard needs a package: pip install tensorboard")

    def add(self, group: str, values: Mapping[str, float | None], step: int) -> None:
        for name, value in values.items():
            if self.writer and value is not None:
                self.writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
