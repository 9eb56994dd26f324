import torch
from torch import nn

from sotlab.structures.tensors import prepare_network

META = torch.device("meta")


def test_a_prepared_network_is_not_scanned_again_unless_it_has_moved():
    class CountingNetwork(nn.Sequential):
        def parameters(self):
            for parameter in super().parameters():
                visited.append(parameter)
                yield parameter

    network, visited = CountingNetwork(nn.Linear(1, 1), nn.Linear(1, 1)), []
    prepare_network(network, META)
    visited.clear()
    prepare_network(network, META)
    assert len(visited) == 1
    network.to_empty(device="cpu")  # as the restoration of a snapshot does
    prepare_network(network, META)
    assert all(parameter.is_meta for parameter in network.parameters())
