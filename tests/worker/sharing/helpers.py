"""A small network with the constructs of the OSTrack family, and a tracker that calls it."""

import numpy as np
import torch
from torch import nn

from sotlab.structures.tracker import Estimate
from sotlab.worker.sharing.networks import intercept_networks, routing

TOKEN_COUNT, WIDTH = 256, 64  # so that the features are large enough to stay on the server


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.embedding, self.head = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 4)
        for weights in self.parameters():
            weights.data = torch.randn(weights.shape, generator=generator) / 4

    def forward_encoder(self, search, mask, states):
        """Selects tokens by `mask`, and replaces an entry of `states`, as OSTrack and MCITrack do."""
        features = self.embedding(search) + torch.linspace(0, 1, WIDTH).to(search.device)
        selected = features[mask].view(len(search), -1, WIDTH).mean(1)
        states[0] = selected if states[0] is None else (states[0] + selected) / 2
        return {"features": features + states[0][:, None], "width": WIDTH}

    def forward(self, features):
        return self.head(features.tanh().transpose(0, 1)).mean(0)


class Tracker:
    def __init__(self, network):
        self.network = network.eval()
        intercept_networks(self)

    def track_frames(self, handler, seed=0, frame_count=3):
        """Return what `check_sharing` expects of a run on random frames."""
        generator, self.states = torch.Generator().manual_seed(seed), [None]
        routing.handler = handler
        try:
            with torch.no_grad():
                frames = torch.rand(frame_count, 1, TOKEN_COUNT, 3, generator=generator)
                return [(Estimate(np.array(self.track(frame).tolist()[0]) + 20), 1.0) for frame in frames]
        finally:
            routing.handler = None

    def track(self, frame):
        mask = torch.arange(TOKEN_COUNT)[None] < 5
        return self.network(self.network.forward_encoder(frame, mask, self.states)["features"])


def stack_boxes(updates):
    return np.array([estimate.box for estimate, _ in updates])
