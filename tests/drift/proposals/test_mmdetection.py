"""The real mmdetection models, with random weights: no test downloads a checkpoint."""

import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import sotlab
from sotlab.drift.base import Observation
from sotlab.drift.proposals import mmdetection
from sotlab.drift.proposals.mmdetection import GA_RPN_CONFIG, GA_RPN_NAME, MMDetection
from sotlab.drift.thesis.correctors import ProposalCorrector
from sotlab.inference.weights import WeightFile
from sotlab.structures.steps import run_steps
from sotlab.utils.errors import InputError
from tests.support import FAST_OVERRIDES, write_lines

OTHER_CONFIG = "retinanet/retinanet_r18_fpn_1x_coco.py"
JOB = ("tracker=mosse", "drift=rpn_literal", "proposals=mmdet", *FAST_OVERRIDES)
INVALID_SETTINGS = [
    ({"config": "nowhere.py", "checkpoint": __file__}, r"config\b.*nowhere\.py.*proposals\.config"),
    ({"config": "rpn/rpn_r50_fpn_1x_coco.py"}, r"rpn_r50_fpn_1x_coco\.py.*proposals\.checkpoint"),
    ({"checkpoint": "nowhere.pth"}, r"proposals\.checkpoint=nowhere\.pth"),
    ({"checkpoint": __file__}, r"test_mmdetection\.py is not a checkpoint"),
    ({"weights_root": "nowhere"}, f"nowhere/{GA_RPN_NAME}"),
    ({"python": "nowhere"}, "python=nowhere"),
    ({"device": "abacus"}, r"'abacus'.*proposals\.device"),
]
IMAGE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


@pytest.fixture(autouse=True)
def disable_download(monkeypatch):
    monkeypatch.setattr(mmdetection, "GA_RPN_WEIGHTS", WeightFile(GA_RPN_NAME, page="its authors"))


@pytest.fixture(scope="module")
def weights_root(tmp_path_factory, mmdet_python):
    directory = tmp_path_factory.mktemp("weights")
    script = Path(__file__).with_name("mmdetection_reference.py")
    np.save(directory / "image.npy", IMAGE)
    subprocess.run(
        [mmdet_python, script, GA_RPN_CONFIG, GA_RPN_NAME, OTHER_CONFIG], cwd=directory, check=True
    )
    return directory


@pytest.fixture
def create_source(weights_root, mmdet_python):
    return partial(MMDetection, weights_root=weights_root, python=mmdet_python, size=256)


def test_an_environment_without_mmdetection_stops_the_job_without_a_fallback(workspace, other_python):
    write_lines(workspace.path / "weights" / GA_RPN_NAME)
    error = workspace.run_unchecked(*workspace.write_videos(1), *JOB, f"python={other_python}").error
    assert f"cannot import mmdetection under {other_python}" in error and "drift-thesis.md" in error


def test_python_reaches_the_source_of_a_drift_module():
    drift = sotlab.spec("drift", "rpn_literal", proposals="mmdet", python="environment")
    assert drift["corrector"]["proposals"]["python"] == "environment"


def test_ga_rpn_gives_the_boxes_of_mmdetections_own_loader(create_source, weights_root):
    boxes, expected = create_source().propose(IMAGE), np.load(weights_root / "expected.npy")
    assert boxes.shape == (20, 4)
    np.testing.assert_allclose(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), expected, atol=1e-3)
    assert (expected >= 0).all() and (expected[:, 2:] <= (128, 96)).all()


def test_the_corrector_takes_its_candidate_from_ga_rpn(create_source):
    corrector = ProposalCorrector(proposals=create_source(), aspect_tolerance=1, area_tolerance=1)
    candidate = run_steps(corrector.select_candidate(Observation(IMAGE, np.array([40.0, 30, 40, 40]))))
    assert (create_source().propose(IMAGE) == candidate).all(axis=1).any()


def test_a_server_that_exited_is_restarted(create_source):
    source = create_source()
    before, process = source.propose(IMAGE), source.connect()._process
    process.kill()
    process.wait()
    np.testing.assert_array_equal(source.propose(IMAGE), before)


def test_a_job_uses_the_source_and_its_runs_are_reused(workspace, weights_root, mmdet_python):
    always_drifted = ("detector=saliency", "detector.saliency_low=1", "detector.saliency_high=1")
    command = (
        *workspace.write_videos(1, 3),
        *JOB,
        *always_drifted,
        f"weights_root={weights_root}",
        "proposals.size=64",
    )
    first, second = (workspace.run(*command, f"python={mmdet_python}") for _ in range(2))
    assert first.read_table("drift")[0]["detections"] == "2"
    assert any(item.code == "drift_parts" and "proposals=mmdet" in item.message for item in first.diagnostics)
    assert (first.tracked_count, second.tracked_count) == (2, 0)
    assert len(first.message_lines) == 2  # the server's output is not forwarded
    manifests = (workspace.path / "outputs/store").glob("*/.uses/*.json")
    assert any("mmdet/apis/inference.py" in path.read_text() for path in manifests)


def test_ga_rpn_may_return_no_proposals(create_source, weights_root):
    source = create_source(config=str(weights_root / "strict.py"), checkpoint=str(weights_root / GA_RPN_NAME))
    assert source.propose(IMAGE).shape == (0, 4)


def test_a_checkpoint_that_lacks_weights_is_rejected(create_source, weights_root):
    with pytest.raises(InputError, match=r"empty\.pth.*backbone\."):
        create_source(checkpoint=str(weights_root / "empty.pth")).connect()


def test_another_config_runs_with_its_own_checkpoint(create_source, weights_root):
    checkpoint = str(weights_root / "other.pth")
    assert create_source(config=OTHER_CONFIG, checkpoint=checkpoint, size=64).propose(IMAGE).shape[1:] == (4,)
    with pytest.raises(InputError, match=f"other.pth.*{Path(GA_RPN_CONFIG).name}"):
        create_source(checkpoint=checkpoint).connect()


def test_invalid_settings_are_rejected_before_tracking(weights_root, mmdet_python, subtests):
    for params, message in INVALID_SETTINGS:
        with subtests.test(message), pytest.raises(InputError, match=message):
            MMDetection.weight_files(**{"weights_root": weights_root, "python": mmdet_python, **params})
