import csv
import json
import math

import numpy as np
import pytest
from helpers import blobs, parsed, refusal
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group
from sklearn.metrics import calinski_harabasz_score, silhouette_samples
from sklearn.neighbors import kneighbors_graph

from ssr2_vlc import data
from ssr2_vlc import eval as tables
from ssr2_vlc.eval import cluster_accuracy
from ssr2_vlc.parsing import baseline_modules


def test_one_match_serves_old_and_new():
    assert cluster_accuracy([0, 0, 0, 1, 1], [7] * 5, [1, 1, 1, 0, 0]) == (60, 100, 0)


def test_more_and_fewer_clusters_than_classes():
    assert cluster_accuracy([0, 0, 1, 1], [0, 1, 2, 3], [1, 1, 0, 0])[0] == 50
    overall, _, new = cluster_accuracy([0, 5, 9, 9], [40, 40, 2, 2], [True] * 4)
    assert overall == 75 and math.isnan(new)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1), st.permutations(range(5)))
def test_accuracy_ignores_how_clusters_are_numbered(pairs, renumbering):
    labels, clusters = np.array(pairs).T
    assert (
        cluster_accuracy(labels, np.array(renumbering)[clusters], labels < 2)[0]
        == cluster_accuracy(labels, clusters, labels < 2)[0]
    )
    assert cluster_accuracy(labels, np.array(renumbering)[labels], labels < 2)[0] == 100


def test_embedding_measures_match_scikit_learn():
    x, truth, _ = (part.numpy() for part in blobs(5, 20, 0, spread=0.3))
    rows, columns = kneighbors_graph(x, 10, metric="cosine").nonzero()
    assert tables.consistency(x, truth) == pytest.approx((truth[rows] == truth[columns]).mean())
    assert tables.variance_ratio(x, truth) == pytest.approx(calinski_harabasz_score(x, truth) * 4 / 95, rel=1e-4)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 100))
def test_the_effective_rank_counts_equally_used_directions_in_any_basis(first, second, seed):
    basis = ortho_group.rvs(6, random_state=seed)
    z = np.concatenate([basis[:first], basis[:first], 5 * basis[:second]])
    assert tables.effective_rank(z, [3] * 2 * first + [8] * second) == pytest.approx((first + second) / 2)


def test_the_effective_rank_weighs_singular_values_and_not_their_squares():
    assert tables.effective_rank(np.diag([3.0, 1.0]), [0, 0]) == pytest.approx(0.75**-0.75 * 0.25**-0.25)
    assert tables.effective_rank(np.zeros((0, 2)), []) is None


def test_sampled_measures_keep_their_meaning_with_many_classes():
    x, truth, _ = (part.numpy() for part in blobs(100, 12, 0, spread=0.15))
    rows = np.arange(0, 1200, 4)  # three images a class, among which ρ could be 0.2 at most
    sampled, whole = tables.measures(x, truth, rows), tables.measures(x, truth)
    assert whole["rho"] > 0.7 and sampled == pytest.approx(whole, abs=0.03)
    assert sampled["silhouette"] == pytest.approx(silhouette_samples(x, truth, metric="cosine")[rows].mean(), abs=1e-5)


def stored(folder, flags, score, **more):
    s = parsed("ssr2", flags.split())
    result = {"format": 1, "settings": s.identity(), "changes": s.changes(), "seed": s.seed, "data": "", "weights": {}}
    result["name"] = s.name
    folder.mkdir()
    (folder / "results.json").write_text(json.dumps(result | {"all": score, "n_unlabelled": 30, "scored_on": "x"} | more))
    return str(folder)


def test_tables_average_seeds_only_and_name_unfinished_runs(tmp_path, capsys):
    runs = [
        ("--seed 0", 70.0),
        ("--seed 1", 72.0),
        ("--seed 1", 72.0),
        ("--seed 2 --alignment clip", 10.0),
        ("--base-prompt a_b&c", 5.0),
    ]
    folders = [stored(tmp_path / str(i), f"--dataset cub {flags}", score) for i, (flags, score) in enumerate(runs)]
    (tmp_path / "going").mkdir()

    def show(style):
        tables.main([*folders, str(tmp_path / "going"), "--columns", "all", "--format", style])
        return capsys.readouterr()

    out, err = show("csv")
    head, ablation, main, _ = csv.reader(out.splitlines())
    assert head[-1].startswith("published") and "unfinished" in err and "going" in err and "repeat of seed 1" in err
    assert head[3:9] == ["alignment", "base_prompt", "seeds", "n", "all", "all std"]
    assert float(main.pop(8)) == pytest.approx(2**0.5)
    assert main[3:] == ["none", "A photo of a bird", "0 1", "30", "71", "78.3 ± 0.8 / 78.5 ± 1.2 / 78.2 ± 0.9 (SSR² A.6)"]
    assert ablation[3:] == ["clip", "A photo of a bird", "2", "30", "10", "", "77.2 (SSR² B.9)"]
    assert "| 71.0 ± 1.4 |" in show("markdown").out and "71.0 ± 1.4" in show("text").out
    assert r"71.0 $\pm$ 1.4" in show("latex").out and r"a\_b\&c" in show("latex").out
    assert "finished run" in refusal(tables.main, [str(tmp_path / "going")])


def test_a_start_from_clusters_is_named_and_never_averaged_with_a_run_from_before_it(tmp_path, capsys):
    flags = "--dataset flowers --preset clip --epochs 60"
    folders = [stored(tmp_path / "new", f"{flags} --seed 1", 90.0), stored(tmp_path / "old", f"{flags} --start random", 80.0)]
    old = json.loads((tmp_path / "old/results.json").read_text())
    del old["settings"]["start"], old["changes"]["start"]
    (tmp_path / "old/results.json").write_text(json.dumps(old))
    tables.main([*folders, "--columns", "all", "--mix-code"])
    before, now = capsys.readouterr().out.splitlines()[1:]
    assert "clusters" not in before and "80.0" in before and "clusters" in now and "90.0" in now


def test_a_wide_table_has_datasets_as_columns_and_the_best_in_bold(tmp_path, capsys):
    runs = {
        "--dataset cub": 70.0,
        "--dataset cub --seed 1": 72.0,
        "--dataset pets": 90.0,
        "--dataset cub --eps 1 --name ours": 75.0,
        "--dataset pets --eps 2 --name ours": 80.0,
        "--dataset pets --method textgcd": 90.0,
    }
    folders = [stored(tmp_path / str(i), flags, score) for i, (flags, score) in enumerate(runs.items())]
    tables.main([*folders, "--wide", "--columns", "all", "--format", "markdown"])
    assert capsys.readouterr().out.splitlines() == [
        "| method | seeds | cub all | pets all |",
        "|---|---|---|---|",
        "| ssr2 | 2, 1 | 71.0 ± 1.4 | **90.0** |",
        "| ours (ssr2) | 1 | **75.0†** | 80.0 |",
        "| textgcd | 1 | - | **90.0** |",
        "",
        "† one seed, beside means of several",
    ]
    tables.main([*folders, "--wide", "--columns", "all,seed", "--format", "latex"])
    assert capsys.readouterr().out.splitlines()[:8] == [
        r"\begin{tabular}{llcccc}",
        r"\toprule",
        r" &  & \multicolumn{2}{c}{CUB} & \multicolumn{2}{c}{Pets} \\",
        r"\cmidrule(lr){3-4}\cmidrule(lr){5-6}",
        r"method & seeds & All & seed & All & seed \\",
        r"\midrule",
        r"SSR$^2$-GCD & 2, 1 & 71.0 $\pm$ 1.4 & 0.5 $\pm$ 0.7 & \textbf{90.0} & 0 \\",
        r"ours (SSR$^2$-GCD) & 1 & \textbf{75.0$^\dagger$} & 0 & 80.0 & 0 \\",
    ]
    clash = stored(tmp_path / "clash", "--dataset cub --eps 3 --name ours", 1.0)
    assert "would share a cell" in refusal(tables.main, [*folders, clash, "--wide", "--columns", "all"])


def test_published_lists_dinov2_figures_and_names_the_datasets_it_knows(capsys):
    tables.main(["--published", "cub", "--format", "csv"])
    assert "selex,'--image-encoder facebook/dinov2-with-registers-base,87.4,,85.1,,88.5,," in capsys.readouterr().out
    message = refusal(tables.main, ["--published", "birds"])
    assert "no published figures are known for birds" in message and "cub" in message


def test_every_published_row_of_our_methods_is_reached_by_its_flags():
    first_quoted = {(row["method"], row["dataset"], row["flags"]): row for row in reversed(tables.published_rows())}
    for row in first_quoted.values():
        if row["method"] in ("ssr2", "textgcd", "vlc", *baseline_modules()):
            script = "vlc" if row["method"] == "vlc" else "ssr2"
            s = parsed(script, ["--dataset", row["dataset"], "--method", row["method"], *row["flags"].split()])
            assert tables.published({"settings": s.identity(), "changes": s.changes()}).startswith(row["all"]), row


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("flowers", "93.5 ± 0.4 / 93.3 ± 0.8 / 93.9 ± 1.0 (SSR² A.6)"),
        ("flowers --preset clip --retriever backbone", "90.1 (SSR² B.10)"),
        ("flowers --retriever timm/vit_large_patch14_clip_224.openai", "92.4 (SSR² B.10)"),
        ("flowers --preset clip --retriever ViT-L/14 --alignment clip", "91.8 (SSR² B.10)"),
        ("flowers --preset clip --retriever ViT-L/14 --representation contrastive", "91.8 (SSR² B.9, with the H/14 retriever)"),
        ("flowers --preset clip", "93.5 ± 0.4 / 93.3 ± 0.8 / 93.9 ± 1.0 (SSR² A.6, with the H/14 retriever)"),
        ("flowers --representation none", "-"),
        ("flowers --representation none --encoder-lr 0", "87.4 (SSR² B.9)"),
        ("flowers --encoder-lr 0", "-"),
        ("flowers --eps 2", "-"),
        ("flowers --inductive", "-"),
        ("flowers --num-classes auto", "-"),
        ("flowers --num-classes 500", "-"),
        ("pets --preset clip --retriever ViT-L/14", "95.7 ± 0.2 / 95.1 ± 0.5 / 96.0 ± 0.4 (SSR² A.6, with the H/14 retriever)"),
    ],
)
def test_a_run_stands_beside_the_published_row_of_its_retriever(flags, expected):
    chosen = parsed("ssr2", ["--dataset", *flags.split()])
    assert tables.published({"settings": chosen.identity(), "changes": chosen.changes()}) == expected


def test_a_csv_has_negative_numbers_as_numbers_and_a_wide_table_no_absolute_path(tmp_path, capsys):
    (tmp_path / "my-dino").mkdir()
    folder = stored(tmp_path / "run", f"--dataset cub --image-encoder {tmp_path / 'my-dino'}", -0.4)
    tables.main([folder, "--wide", "--columns", "all", "--format", "csv"])
    assert capsys.readouterr().out.splitlines()[1] == "ssr2 --image-encoder my-dino,1,-0.4,"


@pytest.mark.parametrize(
    ("encoder", "expected"),
    [
        ("facebook/dino-vitb16", "60.3"),
        ("facebook/dinov2-base", "71.5"),
        ("facebook/dinov2-with-registers-base", "-"),
        ("/models/dinov2", "-"),
        ("/models/dino-vitb16", "60.3"),
    ],
)
def test_a_run_stands_only_beside_the_figure_of_its_own_backbone(encoder, expected):
    chosen = parsed("ssr2", ["--dataset", "cub", "--method", "simgcd", "--image-encoder", encoder])
    assert tables.published({"settings": chosen.identity(), "changes": chosen.changes()}).split()[0] == expected


def test_the_best_published_figure_on_cifar_100_is_hyp_simgcd_s():
    assert max(float(row["all"].split()[0]) for row in tables.published_rows() if row["dataset"] == "cifar100") == 91.5


def test_the_right_weights_in_a_local_folder_stand_beside_their_published_figure():
    chosen = parsed("ssr2", ["--dataset", "flowers", "--image-encoder", "/models/a.pt", "--retriever", "/models/b"])
    fingerprints = {name: f"{fingerprint} False 1.0 3" for fingerprint, name in tables.KNOWN_WEIGHTS.items()}
    contents = {"image_encoder": fingerprints["ViT-B/16"], "retriever": fingerprints["ViT-L/14"]}
    result = {"settings": chosen.identity(), "changes": chosen.changes(), "contents": contents}
    assert tables.published(result) == "92.4 (SSR² B.10)"


def shown(capsys, folders, *flags):
    tables.main([*folders, "--format", "markdown", *flags])
    header, _, *rows = capsys.readouterr().out.splitlines()
    return [line[2:-2].split(" | ") for line in [header, *rows]]


@pytest.mark.parametrize("wide", [[], ["--wide"]])
@pytest.mark.parametrize("columns", ["all", "settings.eps,all"])
def test_what_a_sweep_varies_is_a_column_in_order_with_the_default(wide, columns, tmp_path, capsys):
    values = ["--eps 10", "--eps 0.05", "", "--eps 2", "--eps 0.1"]
    folders = [stored(tmp_path / str(i), f"--dataset digits --lr 1 {flag}", 50.0) for i, flag in enumerate(values)]
    header, *rows = shown(capsys, folders, "--columns", columns, *wide)
    (column,) = (i for i, title in enumerate(header) if title.endswith("eps"))
    assert [row[column] for row in rows] == ["0.05", "0.1", "0.5", "2", "10"]
    assert all("--lr 1" in str(row) and "--eps" not in str(row) for row in rows)


@pytest.mark.parametrize(
    ("first", "second", "titles"),
    [
        ("--dataset folder --known-classes 2", "--dataset folder --known-classes 7", ["classes 2", "classes 7"]),
        ("--split easy/split.csv", "--split hard/split.csv", ["easy/split", "hard/split"]),
        ("--dataset cub", "--dataset cub --inductive", ["cub all", "cub --inductive all"]),
        ("--dataset cub --split-seed 1", "--dataset cub --split-seed 2", ["seed 1", "seed 2"]),
    ],
)
def test_a_wide_table_ranks_no_run_beside_one_on_another_split(first, second, titles, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("easy", "hard"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "split.csv").touch()
    folders = [stored(tmp_path / "a", f"{first} --name a", 10.0), stored(tmp_path / "b", f"{second} --name b", 20.0)]
    header, *rows = shown(capsys, folders, "--wide", "--columns", "all")
    for title, cells in zip(titles, [["**10.0**", "-"], ["-", "**20.0**"]], strict=True):
        (column,) = (i for i, cell in enumerate(header) if title in cell)
        assert [row[column] for row in rows] == cells


def test_a_run_with_contents_is_still_averaged_with_one_that_has_its_paths_alone(tmp_path):
    runs = tables.read_runs(stored(tmp_path / str(seed), f"--dataset cub --seed {seed}", 1.0) for seed in range(3))
    runs[1] |= {"contents": {"images": "x", "data_root": ""}}
    runs[2] |= {"contents": runs[1]["contents"], "data": "elsewhere", "settings": runs[2]["settings"] | {"data_root": "/b"}}
    assert [len(group) for group in tables.group(runs)] == [3]


@pytest.mark.parametrize("wide", [[], ["--wide"]])
def test_a_collapsed_seed_a_lacking_one_and_our_recipe_are_named(wide, tmp_path, capsys):
    flags = "--dataset cub --preset small --seed"
    folders = [stored(tmp_path / "0", f"{flags} 0", 70.0, nmi=50.0), stored(tmp_path / "1", f"{flags} 1", 2.0, collapsed=True)]
    _, row = shown(capsys, folders, "--columns", "all,nmi", *wide)
    assert "36.0 ± 48.1 (1 collapsed)" in str(row) and "50.0 (1 of 2 seeds" in str(row) and "--recipe adaptive" in str(row)
    tables.main([*folders, "--columns", "all", "--format", "csv", *wide])
    (record,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert record["cub all note" if wide else "all note"] == "1 collapsed"


def test_draws_of_the_labels_are_averaged_on_request(tmp_path, capsys):
    folders = []
    for i, (pool, score) in enumerate([("a", 70.0), ("a", 72.0), ("b", 10.0)]):
        more = {"pool": pool, "contents": {"images": f"draw {i}"}}
        folders.append(stored(tmp_path / str(i), f"--dataset cub --split-seed {i}", score, **more))
    assert len(shown(capsys, folders, "--columns", "all")) == 4
    _, *rows = shown(capsys, folders, "--columns", "all", "--mix-splits")
    assert [row[-1] for row in rows] == ["71.0 ± 1.4", "10.0"] and "0/0 1/0" in rows[0]


@pytest.mark.parametrize(
    ("recorded", "is_quoted"),
    [
        ({"n_labelled": 31_860, "n_unlabelled": 95_255}, True),
        ({"n_labelled": 31_859, "n_unlabelled": 95_255}, False),
        ({"n_labelled": 31_860, "n_unlabelled": 95_255, "official": False}, False),
    ],
)
def test_a_benchmark_of_another_size_gets_no_published_figure(recorded, is_quoted, tmp_path, capsys):
    _, row = shown(capsys, [stored(tmp_path / "run", "--dataset imagenet100", 90.0, **recorded)], "--columns", "all")
    assert ("92.1" in row[-1]) == is_quoted == ("other images" not in row[1])
    assert {name: sizes[0] for name, sizes in data.SIZES.items()} == tables.POOL_SIZES


def test_latex_rows_are_in_words_and_a_user_s_text_stays(tmp_path, capsys):
    folders = [stored(tmp_path / word, f"--dataset cub --alignment clip --base-prompt {word}", 1.0) for word in ("new", "[<]")]
    tables.main([*folders, "--columns", "all", "--format", "latex"])
    table = capsys.readouterr().out
    assert "SSR$^2$-GCD & CUB & alignment clip & new &" in table and "& {[}$<${]} &" in table
