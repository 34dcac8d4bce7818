"""Generalized category discovery with SSR²-GCD and VLC. The README has a map of these files."""

from pathlib import Path

# A checkout keeps the commands and the six stand-alone files beside this folder, and a wheel inside it. They are
# `ssr2_vlc.losses` and so on either way. The .pyi files here tell type checkers and editors so.
if not Path(__file__).with_name("losses.py").exists():
    __path__.append(str(Path(__file__).parent.parent))
