import pytest

from benchmarks.gpu.weights import write_random_weights
from sotlab.trackers.siamese.variants import NanoTrack


@pytest.fixture
def get_weights_root(reference_root, get_random_weights_root):
    """Return a function from a tracker class to the `weights_root` of its reference outputs."""
    return lambda tracker: (
        reference_root / "weights" if tracker is NanoTrack else get_random_weights_root(tracker)
    )


@pytest.fixture
def get_random_weights_root(random_weights_directory):
    return lambda tracker: write_random_weights(tracker, random_weights_directory)


@pytest.fixture(scope="session")
def random_weights_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    yield root
    for path in root.rglob("*.*"):  # a gigabyte, which pytest would keep
        path.unlink()
