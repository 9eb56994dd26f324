import pytest

import sotlab
from sotlab.datasets.otb import OTB
from tests.synthetic import DemoAsOtb


@pytest.fixture
def create_component(nanotrack_root):
    return lambda kind, name, **parts: sotlab.create(kind, name, weights_root=nanotrack_root, **parts)


@pytest.fixture
def otb(reference):
    return OTB(root=reference / "data/otb") if reference else DemoAsOtb()
