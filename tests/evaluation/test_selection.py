import re

import pytest

import sotlab
from tests.support import BOX_ROW, FAST_OVERRIDES, read_csv, write_lines


def select_sequences(**settings):
    return sotlab.evaluate("otb", measures="aor", published="KCF", **settings).sequences


@pytest.mark.parametrize(
    "content",
    [
        b"Deer\nCar4\njogging\n",
        b"\xef\xbb\xbfSequence\r\n deer \r\n\r\ncar-4\r\nJogging-1\r\nJogging_2",
        b'# the hard ones\n"Deer", Car4;Jogging,\n',
    ],
)
def test_file_lists_sequence_names(tmp_path, content):
    (tmp_path / "hard.txt").write_bytes(content)
    hard = ["Car4", "Deer", "Jogging-1", "Jogging-2"]
    assert select_sequences(sequences=tmp_path / "hard.txt") == hard
    assert set(select_sequences()) - set(select_sequences(exclude=tmp_path / "hard.txt")) == set(hard)


def test_attributes_are_united_and_exclude_subtracts():
    attributes = sotlab.evaluate("otb").attributes
    expected = [name for name, codes in attributes.items() if {"OV", "LR"} & set(codes) and "FM" not in codes]
    assert select_sequences(sequences=["ov", "low resolution", "Deer"], exclude="FM") == expected


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"sequences": "OCCL"}, "Nor is it a file, or one of the attributes BC, DEF"),
        ({"exclude": "missing.txt"}, "unknown sequence 'missing.txt'.*Nor is it a file"),
        ({"sequences": "Deer", "exclude": "FM"}, "exclude=FM leaves no sequence"),
        ({"sequences": "typo.txt"}, "typo.txt: unknown sequence 'Dear': did you mean Deer"),
        ({"sequences": "empty.txt"}, "empty.txt names no sequence"),
        ({"sequences": "Deer", "holdout": 0.5}, "holdout= needs at least 2 videos"),
        ({"holdout": 1}, "holdout must be a number from 0.01 to 0.99"),
    ],
)
def test_invalid_selection_names_its_cause(tmp_path, monkeypatch, settings, pattern):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "typo.txt", "Car4", "Dear")
    write_lines(tmp_path / "empty.txt")
    with pytest.raises(sotlab.InputError, match=pattern):
        select_sequences(**settings)


def test_sequence_name_takes_precedence_over_an_attribute(tmp_path):
    for name, attribute in (("night", "rain"), ("street", "night"), ("field", "rain")):
        write_lines(tmp_path / "d" / name / "groundtruth.txt", BOX_ROW, BOX_ROW)
        write_lines(tmp_path / "d" / name / "attributes.txt", attribute)
        write_lines(tmp_path / "r/T" / f"{name}.txt", BOX_ROW, BOX_ROW)
    job = {"dataset": tmp_path / "d", "results": tmp_path / "r"}
    assert sotlab.evaluate(**job, sequences="night").sequences == ["night"]
    assert sotlab.evaluate(**job, exclude="rain").sequences == ["street"]


def test_score_file_supports_exclude(tmp_path):
    path = write_lines(tmp_path / "aor.csv", "sequence,a", "walk,0.2", "run,0.4", "swim,0.9")
    assert sotlab.evaluate(scores=path, exclude="swim").totals["aor"] == pytest.approx([0.3])


def test_split_is_seeded_complete_and_grouped_by_video():
    splits = [
        sotlab.evaluate("otb", measures="aor", published="KCF", holdout=0.3, holdout_seed=s) for s in range(8)
    ]
    assert len({tuple(scores.sequences) for scores in splits}) == 8
    assert select_sequences(holdout=0.3, seed=5) == splits[0].sequences
    for scores in splits:
        assert sorted(scores.sequences + scores.tuning_sequences) == sorted(
            splits[0].sequences + splits[0].tuning_sequences
        )
        assert (
            len(scores.sequences) + len(scores.tuning_sequences) == 100 and 29 <= len(scores.sequences) <= 31
        )
        assert ("Jogging-1" in scores.sequences) == ("Jogging-2" in scores.sequences)


def test_winner_is_chosen_on_the_tuning_split_only(workspace):
    """One variant is perfect on the tuning part only, and the other on the held-out part only."""
    names = [f"clip{number}" for number in range(6)]
    for name in names:
        write_lines(workspace.path / "d" / name / "groundtruth.txt", BOX_ROW, BOX_ROW)
        write_lines(workspace.path / "any/T" / f"{name}.txt", BOX_ROW, BOX_ROW)
    held_out = sotlab.evaluate(workspace.path / "d", results=workspace.path / "any", holdout=0.5).sequences
    for name in names:
        for directory, is_correct in (("lucky", name in held_out), ("tuned", name not in held_out)):
            write_lines(
                workspace.path / directory / "T" / f"{name}.txt",
                BOX_ROW,
                BOX_ROW if is_correct else "90,90,5,5",
            )
    result = workspace.run(
        "-m", "dataset=folder", "dataset.root=d", "results=lucky,tuned", "holdout=0.5", *FAST_OVERRIDES
    )
    assert "tuning split: T [results=tuned]" in result.stdout
    (winner,) = (row for row in result.read_table("variants/tuning") if row["chosen"] == "True")
    assert (winner["tracker"], winner["aor_tuning"], winner["aor_held_out"]) == (
        "T [results=tuned]",
        "1.0",
        "0.5",
    )
    assert [row["part"] for row in result.read_table("variants/split")].count("tuning") == 3
    main = read_csv(result.directory / "paper/main.csv")
    assert {(row["tracker"], row["value"]) for row in main if row["measure"] == "aor"} == {
        ("T [results=tuned]", "0.5")
    }


@pytest.mark.parametrize("dataset", ["uav123", "vot"])
def test_bundle_splits_by_video_without_a_local_copy(dataset):
    scores = sotlab.evaluate(dataset, holdout=0.5)
    held_out, tuning = (
        {re.sub(r"_\d$", "", name) for name in part} for part in (scores.sequences, scores.tuning_sequences)
    )
    assert held_out and tuning and not held_out & tuning


def test_basis_names_the_selected_attribute():
    basis = sotlab.evaluate("otb", measures="aor", sequences="OV", exclude="Box").basis
    assert "13 of 100 sequences (OV without Box)" in str(basis)
