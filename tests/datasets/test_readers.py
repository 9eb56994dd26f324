"""The directory layouts of the benchmarks."""

import re
import shutil

import pytest

import sotlab
from sotlab.datasets.box_validation import XYWH_EVIDENCE, inspect_annotations
from tests.datasets.helpers import create_dataset, read_image_indices
from tests.support import BOX_ROW, write_images, write_lines

UAV_10FPS = "UAV123_10fps"
# The dataset, its sequences, their frames, and the sequences whose images the reference data has.
REAL_SIZES = [
    ("otb", 100, 59_035, 14),
    ("vot", 60, 21_356, 2),
    ("tc128", 129, 55_346, 0),
    ("uav123", 123, 112_578, 0),
    ("lasot", 280, 685_360, 0),
    ("dtb70", 70, 15_777, 0),
]


def test_real_annotations_have_the_published_sizes(reference_root, subtests):
    for name, sequence_count, frame_count, video_count in REAL_SIZES:
        with subtests.test(name):
            source = sotlab.create("dataset", name, data_root=reference_root / "data")
            loaded = [source.load(sequence_name) for sequence_name in source.names()]
            assert (len(loaded), sum(map(len, loaded))) == (sequence_count, frame_count)
            assert len([sequence.require_frames() for sequence in loaded if sequence.frames]) == video_count
            assert all(inspect_annotations(sequence) in (None, XYWH_EVIDENCE) for sequence in loaded)


def test_tnl2k_combines_toolkit_annotations_with_frames(reference_root, tmp_path):
    shutil.unpack_archive(reference_root / "data/tnl2k/annos.tar.gz", tmp_path, filter="data")
    write_images(tmp_path / "TNL2K_test_subset/CM_manypeople1_done/imgs", ["00001.jpg"])
    tnl2k = create_dataset("tnl2k", tmp_path)
    loaded = [tnl2k.load(name) for name in tnl2k.names()]
    assert (len(loaded), sum(map(len, loaded))) == (700, 516_038)
    assert sum(sequence.absent.sum() for sequence in loaded) in (65_252, 65_253)
    assert [sequence.name for sequence in loaded if sequence.frames] == ["CM_manypeople1_done"]
    assert all("AS" in sequence.attributes for sequence in loaded if sequence.name.startswith("advSamp"))


@pytest.mark.parametrize(
    ("name", "options", "boxes", "images", "title", "size"),
    [
        ("dtb70", {}, "Zebra/groundtruth_rect.txt", "Zebra/img", "DTB70", 70),
        ("tnl2k", {}, "Zebra/groundtruth.txt", "Zebra/imgs", "TNL2K", 700),
        ("nfs", {}, "anno/nfs_Zebra.txt", "sequences/Zebra", "NfS-30 (pytracking's repack)", 100),
        ("tc128", {}, "anno/Zebra.txt", "Zebra/img", "TC128", 129),
        ("votlt", {}, "Zebra/groundtruth.txt", "Zebra/color", "VOT2018-LT", 35),
        (
            "uav123",
            {"subset": UAV_10FPS},
            f"anno/{UAV_10FPS}/Zebra.txt",
            f"data_seq/{UAV_10FPS}/Zebra",
            UAV_10FPS,
            123,
        ),
        ("folder", {}, "anno/Zebra_gt.txt", "sequences/Zebra", "d", 1),
    ],
)
def test_layout_is_read_with_its_frames_and_full_size(tmp_path, name, options, boxes, images, title, size):
    write_lines(tmp_path / "d" / boxes, BOX_ROW, BOX_ROW)
    write_images(tmp_path / "d" / images, ["00001.jpg", "00002.jpg"])
    write_lines(tmp_path / "r/T/Zebra.txt", BOX_ROW, BOX_ROW)
    scoreboard = sotlab.evaluate(create_dataset(name, tmp_path / "d", **options), results=tmp_path / "r")
    assert (scoreboard.basis.title, scoreboard.sequences, scoreboard.basis.total) == (title, ["Zebra"], size)
    assert (scoreboard.totals["aor"], read_image_indices(scoreboard.runs.sequences[0])) == ([1], [0, 1])


def test_lasot_extension_shares_the_lasot_root(tmp_path):
    for name in ("atv/atv-1", "airplane/airplane-1", "airplane/airplane-2"):
        write_lines(tmp_path / "d" / name / "groundtruth.txt", BOX_ROW, BOX_ROW)
        write_lines(tmp_path / "r/T" / f"{name.partition('/')[2]}.txt", BOX_ROW, BOX_ROW)
        for flags in ("full_occlusion.txt", "out_of_view.txt"):
            write_lines(tmp_path / "d" / name / flags, "0,0")
    scoreboards = [
        sotlab.evaluate(create_dataset(name, tmp_path / "d"), results=tmp_path / "r")
        for name in ("lasot_ext", "lasot")
    ]
    assert [(scoreboard.sequences, scoreboard.basis.total) for scoreboard in scoreboards] == [
        (["atv-1"], 150),
        (["airplane-1"], 280),
    ]
    assert create_dataset("lasot", tmp_path / "d", split="train").names() == ["airplane-2"]


def test_uav123_10fps_maps_image_numbers(tmp_path):
    write_lines(tmp_path / f"anno/{UAV_10FPS}/car16_2.txt", BOX_ROW, BOX_ROW)
    write_images(
        tmp_path / f"data_seq/{UAV_10FPS}/car16", [f"{number:06d}.jpg" for number in range(138, 142)]
    )
    assert read_image_indices(create_dataset("uav123", tmp_path, subset=UAV_10FPS).load("car16_2")) == [1, 2]


def test_flat_annotations_are_read_with_their_flags(tmp_path):
    for path in ("S1_gt.txt", "S2.txt"):
        write_lines(tmp_path / path, BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "readme.txt", "no boxes")
    write_lines(tmp_path / "att/S1_att.txt", "0,1")
    write_lines(tmp_path / "absent/S2.txt", 0, 1)
    dataset = create_dataset("folder", tmp_path)
    first, second = map(dataset.load, dataset.names())
    assert (first.name, first.attributes, second.annotated.tolist()) == ("S1", ("att2",), [True, False])


@pytest.mark.parametrize("spelling", ["-Deer", "!Deer", "~deer", "Car1*", "Deer?"])
def test_sequence_name_pattern_raises(spelling):
    with pytest.raises(sotlab.InputError, match=re.escape(f"{spelling!r}: pattern")):
        sotlab.evaluate("otb", sequences=spelling)


def test_sequence_name_may_start_with_a_hyphen(tmp_path):
    write_lines(tmp_path / "TEST/anno/-3TIfnTSM6c_0.txt", BOX_ROW)
    assert create_dataset("trackingnet", tmp_path).select_names(["-3TIfnTSM6c_0"]) == ["-3TIfnTSM6c_0"]


def test_otb_subsets_and_attributes(synthetic_root):
    root = synthetic_root / "otb"
    assert [len(create_dataset("otb", root, subset=name).names()) for name in ("otb2013", "tb50")] == [51, 50]
    otb = create_dataset("otb", root)
    assert sum("OCC" in otb.load(name).attributes for name in otb.names()) == 49
    assert otb.load("Tiger1").trimmed_rows == 5


def test_real_videos_have_the_expected_annotation_counts(reference_root):
    videos = create_dataset("folder", reference_root / "data/videos")
    david, yamaha = map(videos.load, videos.names())
    assert (len(david.require_frames()), david.annotated.sum()) == (462, 93)
    assert (len(yamaha), (~yamaha.annotated).sum()) == (3143, 839)


def test_otb_reads_only_the_annotated_image_range(tmp_path):
    write_lines(tmp_path / "Football1/groundtruth_rect.txt", *[BOX_ROW] * 74)
    write_images(tmp_path / "Football1/img", [f"{number:04d}.jpg" for number in range(1, 26)])
    with pytest.raises(sotlab.InputError, match="25 frames but 74 rows"):
        create_dataset("otb", tmp_path).load("Football1").require_frames()
    for number in range(26, 82):
        (tmp_path / f"Football1/img/{number:04d}.jpg").touch()
    assert len(create_dataset("otb", tmp_path).load("Football1").require_frames()) == 74


def test_nfs_30fps_keeps_every_eighth_row(tmp_path):
    rows = [f'0 {row} 10 {row + 20} 40 {row} 0 0 0 "a ball"' for row in range(16)]
    for fps, image_count in ((30, 2), (240, 16)):
        write_lines(tmp_path / f"ball/{fps}/ball.txt", *rows)
        write_images(
            tmp_path / f"ball/{fps}/ball", [f"{number + 1:05d}.jpg" for number in range(image_count)]
        )
    assert create_dataset("nfs", tmp_path).load("ball").boxes.tolist() == [[0, 10, 20, 30], [8, 10, 20, 30]]
    assert len(create_dataset("nfs", tmp_path, fps=240).load("ball")) == 16


def test_tc128_finds_sidecar_files_by_suffix(tmp_path):
    directory = tmp_path / "Temple-color-128/Hurdle_ce2"
    write_lines(directory / "Hurdle_ce2_gt.txt", BOX_ROW, BOX_ROW)
    write_lines(directory / "hurdle_ce2_frames.txt", "2,3")
    write_lines(directory / "Hurdle_ce2_att.txt", "DEF", "FM")
    write_images(directory / "img", ["0001.jpg", "0002.jpg", "0003.jpg", "0004.jpg"])
    sequence = create_dataset("tc128", tmp_path).load("Hurdle_ce2")
    assert (read_image_indices(sequence), sequence.attributes) == ([1, 2], ("DEF", "FM"))


def test_lasot_reads_absence_from_flag_files(tmp_path):
    write_lines(tmp_path / "testing_set.txt", "cat-1")
    write_lines(tmp_path / "cat/cat-1/groundtruth.txt", BOX_ROW, BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "cat/cat-1/full_occlusion.txt", "0,1,0")
    write_lines(tmp_path / "cat/cat-1/out_of_view.txt", "0,0,1")
    write_lines(tmp_path / "att/cat-1.txt", ",".join("10000000000001"))
    sequence = create_dataset("lasot", tmp_path).load("cat-1")
    assert (sequence.annotated.tolist(), sequence.attributes) == ([True, False, False], ("IV", "ARC"))


def test_got10k_reads_cover_and_resolution(tmp_path):
    directory = tmp_path / "val/GOT-10k_Val_000001"
    write_lines(directory / "groundtruth.txt", BOX_ROW, BOX_ROW)
    write_lines(directory / "cover.label", 8, 0)
    write_lines(directory / "meta_info.ini", "[METAINFO]", "root_class: animal", "resolution: (640, 360)")
    sequence = create_dataset("got10k", tmp_path).load(directory.name)
    assert sequence.absent.tolist() == [False, True]
    assert (sequence.frame_size, sequence.attributes) == ((640, 360), ("animal",))


def test_uav123_targets_share_a_video(tmp_path):
    write_lines(tmp_path / "anno/UAV123/car16_2.txt", BOX_ROW, "NaN,NaN,NaN,NaN")
    write_images(tmp_path / "data_seq/UAV123/car16", [f"{number:06d}.jpg" for number in range(414, 418)])
    sequence = create_dataset("uav123", tmp_path).load("car16_2")
    assert (read_image_indices(sequence), sequence.annotated.tolist()) == ([1, 2], [True, False])


def test_trackingnet_test_split_is_start_only(tmp_path):
    write_lines(tmp_path / "TEST/anno/a_0.txt", BOX_ROW)
    write_images(tmp_path / "TEST/frames/a_0", [f"{number}.jpg" for number in range(11)])
    sequence = create_dataset("trackingnet", tmp_path).load("a_0")
    assert (read_image_indices(sequence), sequence.start_only) == (list(range(11)), True)


def test_vot_mixes_boxes_and_polygons(tmp_path):
    write_lines(tmp_path / "ants/groundtruth.txt", BOX_ROW, "10,10,30,10,30,30,10,30")
    write_lines(tmp_path / "ants/occlusion.label", 0, 1)
    write_images(tmp_path / "ants", ["00000001.jpg", "00000002.jpg"])
    sequence = create_dataset("vot", tmp_path, year=2016).load("ants")
    assert [region.kind for region in sequence.regions] == ["box", "polygon"]
    assert (sequence.boxes[1].tolist(), sequence.attributes) == ([9.5, 9.5, 21, 21], ("occlusion",))


def test_combined_dataset_separates_equal_names(synthetic_root, tmp_path):
    combined = sotlab.create("dataset", "combined", datasets=["otb", "vot"], data_root=synthetic_root)
    results = [tmp_path / "otb/T", tmp_path / "vot2018/T"]
    for directory, source in zip(results, ("otb/ATOM", "vot2018/LADCF"), strict=True):
        shutil.copytree(synthetic_root / "results" / source, directory)
    scoreboard = sotlab.evaluate(combined, results=results)
    basis = scoreboard.basis
    assert (basis.title, len(scoreboard.sequences), basis.total) == ("OTB-100 + VOT2018", 102, 160)
    assert "protocol ope" in str(basis)
    aor = dict(zip(scoreboard.sequences, scoreboard.table("aor").values[0], strict=True))
    assert aor["otb/Basketball"] != aor["vot/basketball"]


def test_selecting_one_sequence_reads_no_other(tmp_path):
    for name, row in (("good", BOX_ROW), ("bad", "nonsense")):
        write_lines(tmp_path / "data" / name / "groundtruth.txt", row, row)
        write_lines(tmp_path / "results/mine" / f"{name}.txt", row, row)
    scoreboard = sotlab.evaluate(
        create_dataset("folder", tmp_path / "data"), results=tmp_path / "results", sequences="Good"
    )
    assert (scoreboard.sequences, scoreboard.totals["aor"]) == (["good"], [1])


def test_demo_depends_only_on_its_seed():
    first, repeated, other = (
        next(sotlab.create("dataset", "demo", scene_seed=seed).load("everything").frames.read([7]))
        for seed in (0, 0, 1)
    )
    assert (first == repeated).all()
    assert (first != other).any()


def test_vot_reads_anchor_file_variants(tmp_path):
    write_lines(tmp_path / "a/groundtruth.txt", BOX_ROW, BOX_ROW, BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "a/groundtruth_rect.txt", *["1,1,1,1"] * 4)
    for rows in (["1", "", "", "-1"], ["1", "0", "0", "-1.0", "0"], ["1\n", "0\n", "0\n", "-1\n"]):
        write_lines(tmp_path / "a/anchor.value", *rows)
        sequence = create_dataset("vot", tmp_path, year=2021).load("a")
        assert (sequence.boxes[0, 0], sequence.anchors.tolist()) == (10, [1, 0, 0, -1])


def test_flat_directory_serves_uav123_and_uav20l_but_not_10fps(tmp_path):
    flat = tmp_path / "UAV123"
    for name in ("bike1", "boat1", "car1", "car1_1", "car1_2"):
        write_lines(flat / f"{name}.txt", BOX_ROW, BOX_ROW)
    assert create_dataset("uav123", flat).names() == ["bike1", "boat1", "car1_1", "car1_2"]
    assert create_dataset("uav123", flat, subset="UAV20L").names() == ["bike1", "car1"]
    with pytest.raises(sotlab.InputError, match=f"{UAV_10FPS} is missing"):
        create_dataset("uav123", flat, subset=UAV_10FPS).names()


def test_demo_key_is_stable():
    """Stored runs on the demo hash these strings."""
    frames = sotlab.create("dataset", "demo").load("occlusion").frames
    assert frames.get_key_parts()[1] == "Scene(seed=(0, 1), length=50, difficulties=('OCC',))"


@pytest.mark.parametrize(
    ("dataset", "setting"),
    [("got10k", "split"), ("lasot", "split"), ("nfs", "fps"), ("otb", "subset"), ("vot", "polygon_box")],
)
def test_unknown_choice_names_its_setting(tmp_path, dataset, setting):
    with pytest.raises(sotlab.InputError, match=rf"dataset\.{setting} 'other'"):
        sotlab.create("dataset", dataset, root=tmp_path, **{setting: "other"})
