import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from sotlab.worker.shared_memory import SharedBuffer
from sotlab.worker.sharing import batches, graphs
from sotlab.worker.sharing.check import check_sharing
from sotlab.worker.sharing.client import NetworkClient, OutputPlaceholder
from sotlab.worker.sharing.networks import SharingError
from sotlab.worker.sharing.server import NetworkServer
from tests.inference.support import record_graphs
from tests.worker.sharing.helpers import TOKEN_COUNT, WIDTH, Network, Tracker, stack_boxes

BATCH_SIZE = 4


@pytest.fixture
def track_shared(request, monkeypatch):
    """Start a server, and return a function that runs a tracker as its client."""
    recorded = record_graphs(monkeypatch, graphs)
    if getattr(request, "param", None) == "graphs":
        monkeypatch.setattr(batches, "GRAPH_DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    runner, _ = check_sharing(Tracker(Network()).track_frames, "cpu", "32-true", BATCH_SIZE)
    with tempfile.TemporaryDirectory() as directory:  # the path of a socket has at most 107 bytes
        server = NetworkServer(f"{directory}/network", runner)
        server.start()

        def track(tracker, seed=0, frame_count=3):
            client = NetworkClient(f"{directory}/network", SharedBuffer(Path(directory, f"inputs{seed}")))
            try:
                boxes = stack_boxes(tracker.track_frames(client.call_network, seed, frame_count))
                client.validate_run()
            finally:
                client.close()
            return boxes

        track.runner, track.graphs = runner, recorded
        yield track


@pytest.mark.parametrize(
    ("track_shared", "graph_count"), [("eager", 0), ("graphs", 3)], indirect=["track_shared"]
)
def test_boxes_equal_the_unshared_ones_whichever_calls_share_a_batch(track_shared, graph_count, monkeypatch):
    seeds, run_batch, sizes = range(6), track_shared.runner.run_batch, []
    trackers = [Tracker(Network()) for _ in seeds]
    alone = [track_shared(trackers[seed], seed, 20) for seed in seeds]
    monkeypatch.setattr(track_shared.runner, "run_batch", lambda *x: sizes.append(len(x[1])) or run_batch(*x))
    with ThreadPoolExecutor(len(seeds)) as executor:
        together = list(executor.map(track_shared, trackers, seeds, [20] * len(seeds)))
    assert track_shared.runner.capture_failure is None
    assert sum(graph.replay_count > len(seeds) for graph in track_shared.graphs) == graph_count
    assert 1 < max(sizes) <= BATCH_SIZE
    for seed in seeds:
        assert np.array_equal(together[seed], alone[seed])
        assert together[seed] == pytest.approx(
            stack_boxes(trackers[seed].track_frames(None, seed, 20)), abs=1e-5
        )


def test_large_output_is_transferred_only_when_it_is_read(track_shared):
    held = []

    class Reader(Tracker):
        def track(self, frame):
            mask = torch.ones(1, TOKEN_COUNT, dtype=torch.bool)
            features = self.network.forward_encoder(frame, mask, self.states)["features"]
            box = self.network(features)
            held.append(isinstance(features, OutputPlaceholder) and features.held_output.value is None)
            assert features.shape == (1, TOKEN_COUNT, WIDTH)
            features += torch.cat([features], 0).mean()
            return box + self.network(features)

    tracker = Reader(Network())
    assert track_shared(tracker) == pytest.approx(stack_boxes(tracker.track_frames(None)), abs=1e-5)
    assert held == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "modify",
    [
        lambda network: network.head.bias.add_(1),
        lambda network: network.head.bias.data.add_(1),
        lambda network: network.template.data.add_(1),
        lambda network: network.history.fill(1),
        lambda network: setattr(network, "gain", 2),
        lambda network: network.head.register_forward_hook(print),
    ],
)
def test_tracker_that_modifies_its_network_fails_even_if_it_catches_the_error(track_shared, modify):
    class Learner(Tracker):
        def track(self, frame):
            try:
                return super().track(frame)
            except Exception:
                return torch.ones(1, 4)
            finally:
                modify(self.network)

    network = Network()
    network.template, network.history = torch.zeros(1), np.zeros(1)
    with pytest.raises(SharingError, match=r"state|weights"):
        track_shared(Learner(network))


def test_other_weights_are_refused_and_the_server_keeps_the_reason(track_shared):
    other = Network()
    other.head.bias.data += 1
    for network in (other, Network()):
        with pytest.raises(SharingError, match="differs"):
            track_shared(Tracker(network))
