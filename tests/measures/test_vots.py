"""VOTS's measures compared with `vot analysis` on the same files."""

import numpy as np
import pytest

import sotlab
from tests import toolkit
from tests.support import write_lines

VIDEOS = {"one": ["object"], "three": ["1", "2", "10"]}
LENGTH = 60


def make_experiment(**tag):
    quality = {"type": "average_accuracy", "burnin": 0, "ignore_unknown": False, "weighted": False}
    analyses = [quality, {"type": "longterm_ar"}, {"type": "average_quality_auxiliary"}]
    return {
        "type": "unsupervised",
        "multiobject": True,
        "analyses": [analysis | tag for analysis in analyses],
    }


def compute_expected_scores(directory):
    quality, accuracy_robustness, auxiliary = toolkit.run_analysis(directory)
    names = ("quality", "accuracy", "robustness", "nre", "dre", "adq")
    return {
        t: dict(zip(names, [*quality[t], *accuracy_robustness[t][:2], *auxiliary[t]], strict=True))
        for t in quality
    }


def write_random_workspace(directory, tagged):
    rng, special = np.random.default_rng(0), toolkit.import_region_module().Special
    for video, objects in VIDEOS.items():
        sequence_directory = directory / "sequences" / video
        if tagged:
            write_lines(
                sequence_directory / "evaluation.tag", *(int(frame % 5 > 0) for frame in range(LENGTH))
            )
            ignored = [
                toolkit.make_random_region(rng, "mask", np.array([50, 50]), (9, 30)) for _ in range(LENGTH)
            ]
            toolkit.write_regions(sequence_directory / "groundtruth__ignore.txt", ignored)
        for object_id in objects:
            first, absent_count = {"2": (14, 3), "10": (0, 0)}.get(object_id, (0, 20))
            centres = 50 + rng.normal(0, 3, (LENGTH, 2))
            ground_truth = [toolkit.make_random_region(rng, "mask", centre, (20, 16)) for centre in centres]
            for frame in (*range(first), *range(30, 30 + absent_count)):
                ground_truth[frame] = toolkit.make_empty_mask()
            ground_truth[55] = special(0)
            toolkit.write_regions(sequence_directory / f"groundtruth_{object_id}.txt", ground_truth)
            for kind in ("box", "mask"):
                noisy_centres = centres[first + 1 :] + rng.normal(0, 12, (LENGTH - first - 1, 2))
                regions = [
                    toolkit.make_random_region(rng, kind, c)
                    if rng.random() < 0.7
                    else toolkit.make_empty_mask()
                    for c in noisy_centres
                ]
                name = f"{video}_{object_id}" if len(objects) > 1 else video
                path = directory / f"results/{kind}/baseline/{video}/{name}_001.bin"
                toolkit.write_regions(path, [*[special(0)] * first, special(1), *regions])
    experiment = make_experiment(filter_tag="evaluation") if tagged else make_experiment()
    toolkit.write_workspace(directory, experiment, dict.fromkeys(VIDEOS, LENGTH), ["box", "mask"])


@pytest.mark.parametrize("tagged", [False, True], ids=["untagged", "with ignored pixels and frames"])
def test_random_objects_match_the_toolkit_before_and_after_export(tmp_path, tagged):
    write_random_workspace(tmp_path / "workspace", tagged)
    dataset = sotlab.create("dataset", "vots", root=tmp_path / "workspace")
    files = {"export": "vot_binary", "output": tmp_path / "out", "report": False}
    scores = sotlab.evaluate(dataset, results=tmp_path / "workspace", **files)
    assert scores.sequences == ["one", "three_1", "three_2", "three_10"]
    toolkit.assert_scores_match(scores, compute_expected_scores(tmp_path / "workspace"))
    toolkit.assert_scores_match(scores, compute_expected_scores(tmp_path / "out/export/vot_binary"))
    assert dataset.select_names(["Three"]) == scores.sequences[1:]


def test_one_pass_accuracy_requires_the_vots_rules():
    with pytest.raises(sotlab.InputError, match=r"accuracy .*protocol=reset or anchors"):
        sotlab.evaluate("demo", "mosse", measures="accuracy")
