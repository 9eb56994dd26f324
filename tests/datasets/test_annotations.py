"""Attribute files, and the lookup of annotation files in any letter case."""

import pytest

import sotlab
from tests.datasets.helpers import create_dataset, get_diagnostic
from tests.support import BOX_ROW, write_images, write_lines

FLAGS = ",".join("01" * 7)


@pytest.mark.parametrize("dataset_name", ["lasot", "folder"])
@pytest.mark.parametrize("rows", [[FLAGS[:-2]], [BOX_ROW, BOX_ROW], [FLAGS.replace("1", "7")], ["0,1,x"]])
def test_invalid_attribute_file_gives_a_warning(tmp_path, dataset_name, rows):
    for name, attributes in (("airplane-1", [FLAGS]), ("airplane-9", rows)):
        for path in (f"d/{name}.txt", f"r/T/{name}.txt"):
            write_lines(tmp_path / path, BOX_ROW, BOX_ROW)
        write_lines(tmp_path / f"d/absent/{name}.txt", "0,0")
        write_lines(tmp_path / f"d/att/{name}.txt", *attributes)
    dataset = create_dataset(dataset_name, tmp_path / "d")
    scoreboard = sotlab.evaluate(dataset, results=tmp_path / "r", published=False, measures="aor")
    assert scoreboard.totals["aor"] == [1]
    counts = {name: len(attributes) for name, attributes in scoreboard.attributes.items()}
    assert counts == {"airplane-1": 7, "airplane-9": 0}
    warning = get_diagnostic(scoreboard, "invalid_attribute_file")
    assert warning.sequence == "airplane-9" and "att/airplane-9.txt" in warning.message


def test_duplicate_attributes_are_merged(tmp_path):
    write_lines(tmp_path / "a/groundtruth.txt", BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "a/attributes.txt", "night, rain", "night")
    assert create_dataset("folder", tmp_path).load("a").attributes == ("night", "rain")


LAYOUTS = {
    "folder": ("a", {"a/groundtruth.txt": [BOX_ROW, BOX_ROW], "a/attributes.txt": ["night"]}, "a/img"),
    "dtb70": ("a", {"a/groundtruth_rect.txt": [BOX_ROW, BOX_ROW], "att/a.txt": ["1" + ",0" * 10]}, "a/img"),
    "tc128": ("a", {"a/a_gt.txt": [BOX_ROW, BOX_ROW], "a/a_att.txt": ["IV"]}, "a/img"),
    "tnl2k": ("a", {"a/groundtruth.txt": [BOX_ROW, BOX_ROW], "a/language.txt": ["a square"]}, "a/imgs"),
    "vot": (
        "a",
        {"a/groundtruth.txt": [BOX_ROW, BOX_ROW], "a/anchor.value": [1, -1], "a/blur.tag": [0, 1]},
        "a/color",
    ),
    "lasot": (
        "cat-1",
        {
            "cat/cat-1/groundtruth.txt": [BOX_ROW, BOX_ROW],
            "cat/cat-1/full_occlusion.txt": ["0,1"],
            "cat/cat-1/out_of_view.txt": ["0,0"],
        },
        "cat/cat-1/img",
    ),
    "got10k": (
        "a",
        {
            "val/a/groundtruth.txt": [BOX_ROW, BOX_ROW],
            "val/a/cover.label": [8, 0],
            "val/a/meta_info.ini": ["root_class: x"],
        },
        "val/a",
    ),
}


@pytest.mark.parametrize("dataset_name", LAYOUTS)
def test_file_names_are_case_insensitive(tmp_path, dataset_name):
    name, files, frames = LAYOUTS[dataset_name]
    descriptions = []
    for root, convert_case in ((tmp_path / "lower", str), (tmp_path / "upper", str.upper)):
        for file, rows in files.items():
            write_lines((root / file).with_name(convert_case((root / file).name)), *rows)
        write_images(root / frames, ["1.png", "2.png"])
        dataset = create_dataset(dataset_name, root)
        sequence = dataset.load(name)
        attributes = [attribute.lower() for attribute in sequence.attributes]
        descriptions.append(
            (name in dataset.names(), sequence.digest, attributes, sequence.context, len(sequence.frames))
        )
    assert descriptions[0] == descriptions[1]


def test_two_case_variants_of_a_file_raise(tmp_path):
    for file in ("GroundTruth.txt", "Groundtruth.txt"):
        write_lines(tmp_path / "a" / file, BOX_ROW, BOX_ROW)
    with pytest.raises(sotlab.InputError, match=r"GroundTruth\.txt and Groundtruth\.txt"):
        create_dataset("folder", tmp_path).load("a")


def test_root_may_be_a_vot_workspace(tmp_path):
    for path in ("sequences/a/groundtruth.txt", "results/T/a.txt"):
        write_lines(tmp_path / path, BOX_ROW, BOX_ROW)
    assert create_dataset("folder", tmp_path).names() == ["a"]
