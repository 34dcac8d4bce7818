"""The papers' figures, from finished runs. The name given to --out picks the format (png, pdf, svg).

python figures.py sweep runs/nu/* --by nu --out nu.png              # a score against a setting, mean ± std over seeds
python figures.py curves runs/losses/* --y rho_image --out rho.png  # a score by epoch, of runs trained with --curves
python figures.py tsne runs/losses/*-seed0 --out tsne.png           # image and text embeddings
python figures.py k runs/vlc/* --out k.png                          # the estimated K beside the true one
python figures.py words runs/vlc/cub-vlc-seed0 --out words.png      # VLC's words, marked where attention exceeds 0.1
"""

import io
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from ssr2_vlc import files
from ssr2_vlc.eval import mix_code, read_runs
from ssr2_vlc.parsing import Parser
from ssr2_vlc.run.figures import curves, k_estimates, sweep, tsne, words
from ssr2_vlc.system import UserError, one_line_errors


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("figure", choices=("sweep", "curves", "tsne", "k", "words"))
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--by", default="eps", help="sweep: the setting on the x axis [%(default)s]")
    parser.add_argument("--y", default="all", help="sweep and curves: the scores, with commas between them [%(default)s]")
    parser.add_argument("--mix-code", action="store_true", help="average runs even if the code was edited between them")
    args = parser.parse_args(argv)
    if args.out.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    results, ys, image = read_runs(args.runs), args.y.split(","), io.BytesIO()
    if args.mix_code:
        results = mix_code(results)
    # Font type 42 is TrueType. Conferences refuse the usual type 3.
    with one_line_errors(), matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42}):
        if args.figure != "words" and (blind := [result["folder"] for result in results if result["all"] is None]):
            raise UserError(f"{blind[0]} has no ground truth to draw: give runs on a --dataset")
        draw = {
            "sweep": lambda: sweep(results, args.by.replace("-", "_"), ys),
            "curves": lambda: curves(results, ys),
            "tsne": lambda: tsne(results),
            "k": lambda: k_estimates(results),
            "words": lambda: words(results[0]),
        }
        draw[args.figure]().savefig(image, format=args.out.suffix[1:], dpi=110)
        files.write(args.out, image.getvalue())


if __name__ == "__main__":
    main()
