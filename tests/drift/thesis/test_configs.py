import pytest

from sotlab.config.composition import compose_config, resolve_config
from sotlab.worker.specs import instantiate


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        ("drift=rpn", "ForegroundDetector ForegroundCorrector SiameseProposals"),
        ("drift=rpn proposals=mmdet", "ForegroundDetector ForegroundCorrector MMDetection"),
        ("drift=rpn corrector=grabcut", "ForegroundDetector GrabCutCorrector"),
        ("drift=rpn_literal", "SaliencyObjectnessDetector ProposalCorrector Detr"),
        ("drift=rpn_literal proposals=edgeboxes", "SaliencyObjectnessDetector ProposalCorrector EdgeBoxes"),
        ("drift=grabcut", "SaliencyDetector GrabCutCorrector"),
        ("drift=grabcut corrector=rpn", "SaliencyDetector ProposalCorrector Detr"),
    ],
)
def test_one_override_swaps_one_part(overrides, parts):
    module = instantiate(resolve_config(compose_config(overrides.split()))["drift"])
    built = [module.detector, module.corrector, getattr(module.corrector, "proposals", None)]
    assert [type(part).__name__ for part in built if part is not None] == parts.split()
