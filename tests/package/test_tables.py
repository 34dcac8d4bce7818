"""Label, vocabulary and caption files as people really save them."""

import os
import unicodedata

import numpy as np
import pytest
from helpers import paint, paint_classes

from ssr2_vlc import rta
from ssr2_vlc.data import DataError, read_class_names
from ssr2_vlc.inputs.labels import read_labels
from ssr2_vlc.inputs.tables import captions, read_list
from ssr2_vlc.photos.collection import collect

rng = np.random.default_rng(0)
VARIANTS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "declared": lambda text: "sep=;\n" + text.replace(",", ";"),
    "title": lambda text: "My birds, spring\n\n" + text,
    "padded title": lambda text: "My birds,\n,\n" + text + ",\n",
    "upper-case header": lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
    "no header": lambda text: text.split("\n", 1)[1],
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "spaces": lambda text: text.replace(",", " , "),
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}


def saved(folder, text, name="table.csv"):
    (folder / name).write_bytes(text.encode(errors="surrogateescape"))
    return folder / name


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_ordinary_variants_give_the_clean_file_s_result(variant, tmp_path):
    labels = saved(tmp_path, variant("path,label\na.jpg,robin\nb.jpg,mésange\n"))
    assert read_labels(labels) == {str(tmp_path / "a.jpg"): "robin", str(tmp_path / "b.jpg"): "mésange"}
    vocabulary = saved(tmp_path, variant("name,latin\nrobin,Erithacus\nmésange,Parus\njay,Garrulus\n"))
    assert read_list(vocabulary) == ["robin", "mésange", "jay"]
    table = saved(tmp_path, variant("url,caption\nhttps://example.org/a.jpg,Fox at dawn\nhttps://example.org/b,Mésange\n"))
    assert rta.word_memory(captions(table)) == ["at", "dawn", "fox", "mésange"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("v.csv", "id,Common name\n1,robin\n2,wren\n"),
        ("v.csv", "1,robin\n2,wren\n"),
        ("v.csv", "Name\nrobin\nwren\n"),
        ("v.tsv", "robin\tErithacus, a thrush\nwren\tTroglodytes, small\n"),
    ],
)
def test_a_vocabulary_s_column(name, text, tmp_path):
    assert read_list(saved(tmp_path, text, name)) == ["robin", "wren"]


def test_entries_that_only_look_like_headers_or_separators_stay(tmp_path):
    assert read_list(saved(tmp_path, "ticket\nlabel\nsmall; brown\ntag\n")) == ["ticket", "label", "small; brown", "tag"]
    assert read_list(saved(tmp_path, '"Tiny" Tim\n12" record\n', "v.txt")) == ['"Tiny" Tim', '12" record']
    with pytest.raises(DataError, match="row 1 looks like a title"):
        read_list(saved(tmp_path, "Birds\nrobin;Erithacus\nwren;Troglodytes\n"))


@pytest.mark.parametrize("rest", ["c.jpg,jay\n", 'c.jpg,"jay"\n', 'c.jpg,jay"\n'])
def test_an_open_quote_in_a_label_file_names_its_row(rest, tmp_path):
    with pytest.raises(DataError, match=r"row 3.*quote"):
        read_labels(saved(tmp_path, f'path,label\na.jpg,robin\nb.jpg,"wren\n{rest}'))


def test_an_open_quote_in_a_vocabulary_names_its_row_and_in_captions_does_no_harm(tmp_path):
    with pytest.raises(DataError, match=r"row 2.*quote"):
        read_list(saved(tmp_path, 'robin\n"wren\njay\ntit\n'))
    text = 'https://example.org/w_1,hh/a.jpg,"Fox\nhttps://example.org/b.jpg;Frog\nimages/pic_one.png,Jay\n'
    assert rta.word_memory(captions(saved(tmp_path, text))) == ["fox", "frog", "jay"]


def test_only_the_caption_column_gives_words(tmp_path):
    table = 'id,Caption,source\nx1,"Fox, red",flickr\nx2,Frog, green,flickr\n'
    assert rta.word_memory(captions(saved(tmp_path, table))) == ["fox", "frog", "green", "red"]


def test_words_keep_their_vowel_marks():
    assert set(rta.word_memory(["लाल लोमड़ी", "นก สุนัขจิ้งจอก"])) == {"लाल", "लोमड़ी", "นก", "สุนัขจิ้งจอก"}
    assert rta.without_names(["लाल", "लाली", "लील"], ["लाल"]) == ["लाली", "लील"]


def test_labels_that_differ_in_case_are_one_class_and_a_line_says_so(tmp_path, capsys):
    labels = read_labels(saved(tmp_path, "a.jpg,Robin\nb.jpg,robin\nc.jpg,robin\na.jpg,ROBIN\nd.jpg,Wren\n"))
    assert list(labels.values()) == ["robin", "robin", "robin", "Wren"]
    assert "'Robin' and 'robin' differ only in how they are written" in capsys.readouterr().err
    paint_classes(tmp_path / "sorted", 2, 2)
    paint_classes(tmp_path / "inbox", 1, 2, seed=1)
    if not (tmp_path / "sorted/Class0").exists():
        (tmp_path / "sorted/class1").rename(tmp_path / "sorted/Class0")
        assert collect(tmp_path / "sorted", tmp_path / "inbox")[0].old_classes == ["Class0"]


@pytest.mark.parametrize(
    "text",
    [
        "Path,Name,Species\nclass0/0.png,0.png,robin\n",
        "Name,Path,Species\n0.png,class0/0.png,robin\n",
        "path,name,bird\nclass0/0.png,0,robin\n",
        "path,name,class name,date\nclass0/0.png,Fred,robin,May\n",
    ],
)
def test_a_column_of_file_names_is_never_the_label(text, tmp_path):
    (file,) = paint_classes(tmp_path, 1, 1)
    assert read_labels(saved(tmp_path, text)) == {str(file): "robin"}


def test_two_columns_that_could_be_the_label_are_asked_about(tmp_path):
    with pytest.raises(DataError, match="which column is the label"):
        read_labels(saved(tmp_path, "path,name,species\na.jpg,Fred,robin\n"))


@pytest.mark.parametrize("on_disk", ["NFC", "NFD"])
@pytest.mark.parametrize("written", ["été\\é.JPG", "ÉTÉ/é.jpg", unicodedata.normalize("NFD", "été/é.JPG"), ".\\été/é.JPG"])
def test_paths_from_another_system_are_found(written, on_disk, tmp_path):
    file = tmp_path / unicodedata.normalize(on_disk, "été/é.JPG")
    file.parent.mkdir()
    file.touch()
    (found,) = read_labels(saved(tmp_path, f"{written},robin\n"))
    assert os.path.samefile(found, file)


def test_a_file_s_name_may_be_latin_1_but_not_the_table(tmp_path):
    name = os.fsdecode(b"caf\xe9.jpg")
    table = saved(tmp_path, f"path,cluster,name,known,confidence\n{name},0,robin,true,0.9\n")
    with pytest.raises(DataError, match="row 2 is not UTF-8"):
        read_labels(table)
    (tmp_path / name).touch()
    assert read_labels(table) == {str(tmp_path / name): "robin"}
    table.write_text("a.jpg,robin\n", encoding="utf-16")
    with pytest.raises(DataError, match="CSV UTF-8"):
        read_labels(table)


def test_lexicons_as_people_save_them(tmp_path):
    (tmp_path / "v.txt").write_bytes("\ufeff red fox \r\n\r\ncafe\u0301, hot\r\n".encode())
    assert read_list(tmp_path / "v.txt") == ["red fox", "café, hot"]
    (tmp_path / "v.txt").write_text("fox", encoding="utf-16")
    with pytest.raises(DataError, match="save it as UTF-8"):
        read_list(tmp_path / "v.txt")


@pytest.mark.parametrize("mark", ["NA", "-1", "nan", "None", "#N/A"])
def test_a_mark_for_a_missing_value_is_no_label_unless_it_is_written_as_text(mark, tmp_path, capsys):
    labels = read_labels(saved(tmp_path, f"path,label\na.jpg,robin\nb.jpg,{mark}\nc.jpg,{mark}\nd.jpg,'{mark}\n"))
    assert labels == {str(tmp_path / "a.jpg"): "robin", str(tmp_path / "d.jpg"): mark}
    assert f"taking {mark} as no label, in 2 rows" in capsys.readouterr().err


def test_a_whole_number_with_a_decimal_point_is_the_same_class(tmp_path):
    labels = read_labels(saved(tmp_path, "a.jpg,1\nb.jpg,1.0\nc.jpg,1\nd.jpg,1.5\ne.jpg,10\n"))
    assert list(labels.values()) == ["1", "1", "1", "1.5", "10"]


def test_paths_without_their_extension_are_refused_for_that(tmp_path):
    with pytest.raises(DataError, match="with its extension"):
        read_labels(saved(tmp_path, "id,label\nIMG_1,robin\nIMG_2,wren\n"))


@pytest.mark.parametrize("read", [read_list, read_class_names])
@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
@pytest.mark.parametrize("text", ["bottle\ncap\nlabel\ncork\n", "cat\ndog\n\ntag\nfox\n", "rank\nname\nnumber\n"])
def test_only_a_first_line_is_a_plain_list_s_header(read, name, text, tmp_path):
    assert read(saved(tmp_path, text, name)) == read(saved(tmp_path, f"\nName\n{text}", name)) == text.split()


@pytest.mark.parametrize(
    "header", ["File,RelativePath,DateTime,Species", "FileName,Card,DateTime,Species", "file,folder,DateTime,label"]
)
def test_a_folder_and_a_name_in_two_columns_make_the_path(header, tmp_path):
    cards = ["", "card 2", "site\\card3"]
    files = [paint(tmp_path / card.replace("\\", "/") / f"IMG_{i}.png", 0, rng) for card in cards for i in range(2)]
    text = "".join(f"IMG_{i}.png,{card},2024-05-01,bird {number}\n" for number, card in enumerate(cards) for i in range(2))
    assert read_labels(saved(tmp_path, f"{header}\n{text}")) == {str(file): f"bird {i // 2}" for i, file in enumerate(files)}


def test_two_columns_of_folders_are_both_joined_and_a_missing_folder_s_labels_go_to_no_other_photo(tmp_path):
    here, there = paint(tmp_path / "a.png", 0, rng), paint(tmp_path / "north/cam1/a.png", 0, rng)
    assert read_labels(saved(tmp_path, "Camera,Station,File,Species\ncam1,north,a.png,fox\n")) == {str(there): "fox"}
    labels = read_labels(saved(tmp_path, "File,RelativePath,Species\na.png,,fox\na.png,gone,owl\n"))
    assert labels == {str(here): "fox", str(tmp_path / "gone/a.png"): "owl"}
