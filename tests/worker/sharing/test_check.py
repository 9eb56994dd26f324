import copy
from functools import partial

import numpy as np
import pytest
import torch

from sotlab.worker.sharing.calls import CallSignature, describe_tensor, pack_value
from sotlab.worker.sharing.check import check_sharing
from sotlab.worker.sharing.graphs import SynchronizationRemover
from sotlab.worker.sharing.networks import SharingError, call_in_precision
from tests.worker.sharing.helpers import TOKEN_COUNT, WIDTH, Network, Tracker, stack_boxes

GLOBAL_STATE = {}


def check(tracker):
    return check_sharing(tracker.track_frames, "cpu", "32-true", 4)


def create_network(forward):
    """Return a `Network` whose output passes through `forward(network, output)`."""

    class Variant(Network):
        def __init__(self):
            super().__init__()
            self.query, self.history = None, []
            self.register_buffer("total", torch.zeros(1))

        def forward(self, features):
            return forward(self, super().forward(features))

    return Variant()


def keep_attribute(network, output):
    network.query = output
    return output


@pytest.mark.parametrize(
    ("forward", "expected_text"),
    [
        (keep_attribute, "Variant.query"),
        (lambda network, output: network.history.append(1) or output, "state"),
        (lambda network, output: output + network.total.add_(1), "state"),
        (lambda network, output: output + network.total.data.add_(1), "more than its arguments"),
        (lambda _, output: output + torch.rand(1), "more than its arguments"),
        (lambda _, output: output / output.abs().max(), "other answers"),
        (lambda _, output: output[:1], "other answers"),
        (lambda _, output: output.flip(0), "other answers"),
        (lambda _, output: output.view(1, 4), "fails on a batch"),
        (lambda _, output: output if output.sum() < 1e9 else -output, "reads the values"),
    ],
)
def test_network_that_cannot_be_batched_is_refused(forward, expected_text):
    with pytest.raises(SharingError, match=expected_text):
        check(Tracker(create_network(forward)))


def test_result_that_bypasses_the_return_value_is_refused():
    class GlobalReader(Tracker):
        def track(self, frame):
            super().track(frame)
            return GLOBAL_STATE["output"]

    with pytest.raises(SharingError, match="more than the results"):
        check(GlobalReader(create_network(lambda _, output: GLOBAL_STATE.update(output=output) or output)))


def test_template_outside_the_networks_attributes_is_refused():
    class Initializing(Tracker):
        def track_frames(self, handler, seed):
            GLOBAL_STATE["template"] = seed
            return super().track_frames(handler, seed)

    with pytest.raises(SharingError, match="more than its arguments"):
        check(Initializing(create_network(lambda _, output: output + GLOBAL_STATE["template"])))


def test_first_rows_mask_that_applies_to_the_whole_batch_is_detected_on_real_samples():
    class SingleMask(Network):
        def forward_encoder(self, search, mask, states):
            return super().forward_encoder(search, mask[:1].expand_as(mask), states)

    runner, _ = check(Tracker(SingleMask()))
    search, mask = torch.rand(1, TOKEN_COUNT, 3), torch.arange(TOKEN_COUNT)[None] < 5
    inputs = pack_value(((search, mask, [None]), {}))
    layouts = tuple(map(describe_tensor, inputs.tensors))
    signature = CallSignature(0, "forward_encoder", inputs.structure, layouts)
    with pytest.raises(SharingError, match="other calls in its batch"):
        runner.run_batch(signature, [[search, mask], [search, mask.flip(1)]])


def test_loop_in_inference_mode_is_accepted():
    class Inferring(Tracker):
        @torch.inference_mode()
        def track(self, frame):
            return super().track(frame * 1)

    tracker = Inferring(Network())
    assert check(tracker)[0].networks.modules[0] is tracker.network


def test_network_that_is_being_compiled_is_not_routed(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert len(Tracker(Network()).track_frames(lambda *_: pytest.fail("the call was routed"))) == 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copy_of_a_network_runs_with_its_own_attributes(duplicate):
    network = Tracker(create_network(lambda network, _: network.query)).network
    other = duplicate(network)
    other.query = 1
    assert (network(torch.zeros(1, 1, WIDTH)), other(torch.zeros(1, 1, WIDTH))) == (None, 1)


def test_copy_of_a_network_keeps_a_method_that_the_tracker_replaced():
    network = Network()
    network.forward = abs
    assert copy.deepcopy(Tracker(network).network)(-1) == 1


@pytest.mark.parametrize("error", [0, 1e-6])
def test_rounding_that_depends_on_the_row_is_accepted_and_recorded(error):
    network = create_network(lambda _, output: output + error * torch.arange(len(output))[:, None])
    runner, _ = check(Tracker(network))
    assert any(plan.rounds_by_row for plan in runner._plans.values()) == bool(error)


def test_input_that_is_modified_in_place_is_refused():
    class Normalizing(Network):
        def forward(self, features):
            return super().forward(features.div_(2))

    with pytest.raises(SharingError, match="in place"):
        check(Tracker(Normalizing()))


def test_rebinding_an_equal_number_is_no_state():
    network = create_network(lambda network, output: setattr(network, "size", int("1000")) or output)
    network.size = 1000
    runner, _ = check(Tracker(network))
    assert runner.networks.modules[0] is network


def test_mixed_precision_reaches_the_network_alone():
    dtypes = []
    tracker = Tracker(create_network(lambda _, output: dtypes.append(output.dtype) or output))
    expected = stack_boxes(tracker.track_frames(None))
    actual = stack_boxes(tracker.track_frames(partial(call_in_precision, "cpu", "bf16-mixed")))
    assert dtypes == [torch.float32] * 3 + [torch.bfloat16] * 3
    assert 0 < np.abs(actual - expected).max() < 0.05
    assert tracker.track(torch.rand(1, TOKEN_COUNT, 3)).dtype == torch.float32


def test_recorded_mask_sizes_give_the_same_selection_without_reading_values():
    search, mask = torch.rand(2, TOKEN_COUNT, 3), torch.rand(2, TOKEN_COUNT) < 0.1
    with SynchronizationRemover() as mode:
        expected_shape = search[mask].shape
    search, mask = search.flip(0), mask.flip(1)
    with mode.rewind():
        actual = search[mask]
    assert torch.equal(actual, search[mask])
    search, mask = search.to("meta"), mask.to("meta")  # these have no values to read
    with mode.rewind():
        assert search[mask].shape == expected_shape
