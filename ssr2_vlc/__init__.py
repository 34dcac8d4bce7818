"""Generalized category discovery with SSR²-GCD and VLC. The README has a map of these files."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ssr2_vlc import removed

if TYPE_CHECKING:
    from ssr2_vlc.run.trained import Trained

__version__ = "0.4.0"

# A checkout keeps the commands and the six stand-alone files beside this folder, and a wheel inside it. They are
# `ssr2_vlc.losses` and so on either way. The .pyi files here tell type checkers and editors so.
if not Path(__file__).with_name("losses.py").exists():
    __path__.append(str(Path(__file__).parent.parent))

sys.meta_path.append(removed.Finder)


def load(run: Path | str, **local: str) -> "Trained":
    """A finished run, which embeds and predicts images. `local` may give `device`, `cache_dir`, or where an encoder is."""
    from ssr2_vlc.run.trained import Trained

    return Trained(Path(run).expanduser(), **local)
