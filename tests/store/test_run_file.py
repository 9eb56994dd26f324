import hashlib

import numpy as np
import pytest

import sotlab
from sotlab.store.run_file import is_intact, read_run, write_run
from sotlab.structures.regions import Regions
from sotlab.structures.runs import Run

# As the first release wrote it. Every later release must still read it.
FORMAT_1 = """\
# {"format": 1, "start": 2, "repeat": 1, "scale": null, "resets": false, "events": {"corrected": [1]}, \
"replaced": {"1": [1.0, 2.0, 3.0, 4.0]}, "provenance": {"seed": 0}}
# x,y,width,height,confidence,absent,code,seconds
10.0,10.0,20.0,20.0,nan,0,-1,0.5
0.1,0.30000000000000004,20.0,20.0,0.25,1,-1,0.125
"""


def write_with_checksum(path, text):
    path.write_bytes(f"{text}# sha256 {hashlib.sha256(text.encode()).hexdigest()}\n".encode())
    return path


def test_format_1_round_trip(tmp_path):
    path = write_with_checksum(tmp_path / "old.txt", FORMAT_1)
    run = sotlab.read_run(path)
    assert (run.start, run.repeat, run.boxes[1, 1], run.replaced) == (2, 1, 0.1 + 0.2, {1: [1, 2, 3, 4]})
    write_run(tmp_path / "new.txt", run)
    assert (tmp_path / "new.txt").read_text().split("\n")[1:4] == FORMAT_1.split("\n")[1:4]
    assert (run.backward, list(run.frames), run.provenance) == (False, [2, 3], {"seed": 0})
    assert np.loadtxt(path, delimiter=",").shape == (2, 8)


def test_later_format_is_rejected(tmp_path):
    with pytest.raises(sotlab.InputError, match=r"run\.txt: format 3"):
        read_run(write_with_checksum(tmp_path / "run.txt", FORMAT_1.replace('"format": 1', '"format": 3')))


def test_random_run_round_trip_is_exact(tmp_path):
    random = np.random.default_rng(0)
    boxes = random.normal(size=(50, 4)) * 10.0 ** random.integers(-20, 20, (50, 4))
    run = Run(
        Regions(boxes),
        codes=random.integers(-1, 3, 50).astype(np.int8),
        confidences=np.append(random.random(49), np.inf),
    )
    write_run(tmp_path / "run.txt", run)
    for field in ("boxes", "codes", "confidences"):
        np.testing.assert_array_equal(getattr(read_run(tmp_path / "run.txt"), field), getattr(run, field))


def test_truncated_file_is_not_intact(tmp_path):
    path = write_with_checksum(tmp_path / "run.txt", FORMAT_1)
    complete = path.read_bytes()
    for length in range(len(complete) - 1):
        path.write_bytes(complete[:length])
        assert not is_intact(path)
