"""Time the report of a large made-up run in a browser. It needs Chromium on the PATH, and playwright.

python scripts/time_report.py --photos 100000 --classes 300
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parent.parent))

from scripts.scale import blobs
from ssr2_vlc.data import Split
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.review import report

PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
CLICKS = {
    "select": "article.new figure",
    "junk": "#mark",
    "undo": "#undo",
    "accept": "article.new .actions button",
    "show all": "article.new .actions button:last-child",
}


def write_report(folder: Path, n: int, k: int) -> Path:
    grain = np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8)
    Image.fromarray(grain).resize((500, 375)).save(folder / "photo.jpg")
    paths = [str(folder / f"IMG_{i:07}.jpg") for i in range(n)]
    for path in paths:
        Path(path).symlink_to(folder / "photo.jpg")

    z, labels, centres = blobs(n, k, 64)
    clusters = labels.where(labels >= 0, (z @ centres.T).argmax(1))
    names = [f"class {c}" for c in range(k)]
    counts = {"n_labelled": int((labels >= 0).sum()), "n_unlabelled": int((labels < 0).sum())}
    result: dict[str, Any] = {"k": k, "k_source": "given", "n_old": k // 2, "names": names, "all": None, "settings": {}, **counts}
    split = Split(list(paths), paths, labels.numpy(), names[: k // 2])
    page = report.render(split, Answers.plain(clusters, torch.rand(n)), z, [[]] * k, result, [], [], report.Review())
    (folder / "report.html").write_text(page, "utf-8")
    return folder / "report.html"


def time_page(file: Path) -> None:
    """Each time runs until the next frame is painted."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        page.evaluate(PAINTED)
        print(f"opening {file.stat().st_size / 1e6:.1f} MB: {time.perf_counter() - start:.2f} s")
        for name, selector in CLICKS.items():
            page.wait_for_timeout(1000)
            start = time.perf_counter()
            page.evaluate(f"document.querySelector('{selector}').click(); {PAINTED}")
            print(f"{name}: {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        time_page(write_report(Path(folder), args.photos, args.classes))


if __name__ == "__main__":
    main()
