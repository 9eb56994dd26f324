import numpy as np
import pytest

import sotlab
from sotlab.datasets.sequence import Sequence
from sotlab.formats.trajectories import read_mat_runs
from sotlab.protocols.one_pass import OnePass, SpatialRobustness, TemporalRobustness
from tests.protocols.scripted import BOX, FAR_BOX, ScriptedTracker, run_protocol


def test_one_pass_starts_at_the_first_annotated_frame():
    run = run_protocol(OnePass(), ScriptedTracker(failure_frames=[2]), [[0, 0, 0, 0], BOX, BOX, BOX])
    assert (run.start, run.boxes.tolist()) == (1, [BOX, FAR_BOX, BOX])


def test_tre_starts_match_the_otb_toolkit(reference_root):
    dataset = sotlab.create("dataset", "otb", data_root=reference_root / "data")
    paths = sorted((reference_root / "results/otb_tre").glob("*.mat"))
    assert len(paths) == 7
    for path in paths:
        sequence = dataset.load(path.stem.rpartition("_")[0].replace("_", "-"))
        starts = [start.frame for start in TemporalRobustness().starts(sequence)]
        assert starts == [run.start for run in read_mat_runs(path)], path.name


def test_tre_results_are_scored_and_their_first_run_serves_as_one_pass(reference_root):
    settings = {
        "results": reference_root / "results/otb_tre",
        "data_root": reference_root / "data",
        "published": False,
    }
    temporal, one_pass = (sotlab.evaluate("otb", protocol=name, **settings) for name in ("tre", "ope"))
    assert str(temporal.basis) == "OTB-100, 7 of 100 sequences, protocol tre, rules otb"
    assert 0.4 < temporal.totals["auc"][0] != one_pass.totals["auc"][0] > 0.4
    with pytest.raises(sotlab.InputError, match="protocol=tre"):
        sotlab.evaluate("otb", protocol="sre", **settings)


def test_sre_has_twelve_starts():
    starts = SpatialRobustness().starts(Sequence("s", np.array([[3.0, 50, 45, 20]]), image_size=(50, 200)))
    assert {start.label: start.box for start in starts} == {
        "left": (1, 50, 45, 20),
        "right": (8, 50, 43, 20),
        "up": (3, 48, 45, 20),
        "down": (3, 52, 45, 20),
        "topLeft": (1, 48, 50, 22),
        "topRight": (3, 48, 48, 22),
        "bottomLeft": (1, 50, 50, 22),
        "bottomRight": (3, 50, 48, 22),
        "scale_8": (8, 52, 36, 16),
        "scale_9": (5, 51, 41, 18),
        "scale_11": (1, 49, 50, 22),
        "scale_12": (1, 48, 50, 24),
    }


def test_invalid_parameter_is_rejected():
    with pytest.raises(sotlab.InputError, match=r"protocol\.segments .*2 to 1000.* 1$"):
        TemporalRobustness(segments=1)
