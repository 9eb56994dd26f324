import multiprocessing
import os
import signal
import threading
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from sotlab.datasets.frames import Frames, FrameView, ImageFiles
from sotlab.datasets.sequence import Sequence
from sotlab.execution import frame_cache, frame_reader
from sotlab.execution.frame_cache import FrameCache, create_frame_cache, open_frame_cache
from sotlab.execution.frame_reader import FrameReader, UnreadableFrameError
from sotlab.protocols.base import Start
from sotlab.protocols.one_pass import OnePass
from sotlab.store.keys import TrackingTask
from sotlab.store.run_file import peek_provenance
from sotlab.structures.runs import UNTRACED
from sotlab.worker.tracing import journal
from tests.support import FAST_OVERRIDES

SHAPE = (6, 8, 3)


def create_task(frames, digest="digest", first=0, backward=False):
    sequence = Sequence("sequence", np.ones((len(frames), 4)), frames)
    return TrackingTask(
        sequence, OnePass(), Start(first, (1, 1, 1, 1), backward=backward), {"frames": digest}
    )


def write_jpegs(directory, count, shape=SHAPE):
    """Write random images, and return them as `cv2.imread` decodes them."""
    directory.mkdir(exist_ok=True)
    paths = [str(directory / f"{index}.jpg") for index in range(count)]
    for path, image in zip(
        paths, np.random.default_rng(count).integers(256, size=(count, *shape)), strict=True
    ):
        cv2.imwrite(path, image.astype(np.uint8))
    return [cv2.imread(path) for path in paths]


def render_frame(index, shape=SHAPE):
    return np.full(shape, index % 256, np.uint8)


class RecordingFrames(Frames):
    """Records the index of each frame that is decoded, after calling `on_decode` with it."""

    def __init__(self, length, has_independent_frames=True, on_decode=int):
        self.length, self.has_independent_frames, self.on_decode = length, has_independent_frames, on_decode
        self.decoded = []

    def __len__(self):
        return self.length

    def read(self, indices):
        return map(self.decode_frame, indices)

    def fetch_frame(self, index, shape=None):
        return lambda: self.decode_frame(index)

    def decode_frame(self, index):
        self.on_decode(index)
        self.decoded.append(index)
        return render_frame(index)


@pytest.fixture
def cache_path(monkeypatch):
    """A cache of 127 blocks, so that frames of a few blocks evict each other."""
    monkeypatch.setattr(frame_cache, "BLOCK_BYTES", 120)
    monkeypatch.setattr(frame_cache, "BYTES_PER_WORKER", 2**14)
    with create_frame_cache([create_task(RecordingFrames(1))] * 2, 1) as path:
        yield path


@pytest.mark.parametrize("seed", range(12))
def test_interleaved_runs_get_their_frames_and_may_modify_them(tmp_path, cache_path, seed):
    rng, runs = np.random.default_rng(seed), []
    cache = FrameCache(cache_path) if seed % 2 else None
    with closing(FrameReader([0, 1, 4][seed % 3], cache, detects_reads=seed % 4 == 0)) as reader:
        for name, shape in enumerate([(6, 8, 3), (8, 6, 3), (4, 4, 3), (10, 11, 3)]):
            images = write_jpegs(tmp_path / str(name), 20 + name, shape)
            for first, backward in zip(rng.integers(19, size=3), [False, False, True], strict=True):
                frames = FrameView(ImageFiles(tmp_path / str(name)), range(1, len(images)))
                task = create_task(frames, name, int(first), backward)
                runs.append((reader.read_frames(task), [images[index + 1] for index in task.frame_indices]))
        while runs:
            actual, expected = runs[index := rng.integers(len(runs))]
            if expected:
                np.testing.assert_array_equal(image := next(actual), expected.pop(0), strict=True)
                image[:] = 0
            else:
                assert list(runs.pop(index)[0]) == []


@pytest.mark.parametrize("thread_count", [0, 3])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("fault", ["truncated", "missing", "resized"])
def test_bad_frame_raises_when_the_run_reaches_it(tmp_path, cache_path, thread_count, is_cached, fault):
    write_jpegs(tmp_path, 6)
    task, path = create_task(ImageFiles(tmp_path)), tmp_path / "3.jpg"
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-20])
    elif fault == "missing":
        path.unlink()
    else:
        cv2.imwrite(str(path), render_frame(0, (8, 6, 3)))
    with closing(FrameReader(thread_count, FrameCache(cache_path) if is_cached else None)) as reader:
        images = reader.read_frames(task)
        assert [next(images).shape for _ in range(3)] == [SHAPE] * 3
        with pytest.raises(UnreadableFrameError, match=r"3\.jpg"):
            next(images)


def test_frames_of_one_sequence_are_decoded_concurrently():
    barrier = threading.Barrier(4, timeout=60)
    frames = RecordingFrames(9, on_decode=lambda index: index and barrier.wait())
    with closing(FrameReader(4)) as reader:
        assert [image[0, 0, 0] for image in reader.read_frames(create_task(frames))] == list(range(9))


def test_sequential_source_is_decoded_in_order_on_one_other_thread():
    threads = []
    frames = RecordingFrames(30, False, lambda _: threads.append(threading.current_thread()))
    with closing(FrameReader(4)) as reader:
        assert [image[0, 0, 0] for image in reader.read_frames(create_task(frames))] == list(range(30))
    assert len(set(threads[1:])) == 1 and not threads[1].is_alive()


@pytest.mark.parametrize(("frame_limit", "expected_depth"), [(1000, 8), (5, 5), (0, 1)])
def test_prefetching_is_bounded(monkeypatch, frame_limit, expected_depth):
    monkeypatch.setattr(frame_reader, "MAX_PREFETCH_BYTES", frame_limit * np.prod(SHAPE))
    frames, reader = RecordingFrames(100), FrameReader(4)
    images = reader.read_frames(create_task(frames))
    next(images)
    reader._executor.shutdown()
    assert sorted(frames.decoded) == list(range(1 + expected_depth))


def test_only_the_main_thread_reads_files_while_reads_are_detected(tmp_path, monkeypatch):
    write_jpegs(tmp_path, 12)
    threads, read_file = set(), ImageFiles._read_file

    def record_thread(frames, index):
        threads.add((threading.current_thread(), journal.is_tracing()))
        return read_file(frames, index)

    monkeypatch.setattr(ImageFiles, "_read_file", record_thread)
    with closing(FrameReader(2, detects_reads=True)) as reader:
        assert len(list(reader.read_frames(create_task(ImageFiles(tmp_path))))) == 12
    assert threads == {(threading.current_thread(), False)}


def test_device_copies_last_for_one_frame_and_end_with_the_run():
    import torch

    from sotlab.inference.frames import _device_copies, pack_frames

    with closing(FrameReader(2)) as reader:
        reader.uploader.enable(cpu := torch.device("cpu"))
        images = reader.read_frames(create_task(RecordingFrames(50)))
        _, previous, current = next(images), next(images), next(images)
        assert id(previous) not in _device_copies and id(current) in _device_copies
        assert [pack_frames([image], cpu).unique().item() for image in (previous, current)] == [1, 2]
        images.close()
        assert not _device_copies


def test_runs_in_lockstep_decode_each_frame_once(cache_path):
    frames = RecordingFrames(300)
    runs = [FrameReader(0, FrameCache(cache_path)).read_frames(create_task(frames)) for _ in range(3)]
    assert [[image[0, 0, 0] for image in row] for row in zip(*runs, strict=True)][-1] == [299 % 256] * 3
    assert frames.decoded == [0, 0, *range(300)]


def test_worker_decodes_later_frames_while_another_decodes_the_current_one(cache_path):
    first, second, decoded = FrameCache(cache_path), FrameCache(cache_path), []

    def record_frame(index):
        decoded.append(index)
        if index == 2:
            raise UnreadableFrameError("not needed yet")
        return render_frame(index)

    def interrupt_decoding(index):
        assert (second.read_frame("a", SHAPE, record_frame, range(4)) == 0).all()
        return render_frame(index)

    first.read_frame("a", SHAPE, interrupt_decoding, range(4))
    assert decoded == [1, 2, 3, 0]
    assert (first.read_frame("a", SHAPE, pytest.fail, range(3, 4)) == 3).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_worker_leaves_no_lock(cache_path):
    def kill_while_decoding():
        FrameCache(cache_path).read_frame(
            "a", SHAPE, lambda _: os.kill(os.getpid(), signal.SIGKILL), range(7, 8)
        )

    process = multiprocessing.get_context("fork").Process(target=kill_while_decoding)
    process.start()
    process.join()
    cache = FrameCache(cache_path)
    assert process.exitcode == -signal.SIGKILL
    assert (cache.read_frame("a", SHAPE, render_frame, range(7, 8)) == 7).all()
    assert (cache.read_frame("a", SHAPE, pytest.fail, range(7, 8)) == 7).all()


def test_cache_without_hits_stores_only_a_sample(cache_path, monkeypatch):
    monkeypatch.setattr(frame_cache, "MAX_WRITES_WITHOUT_HIT", 3)
    frames, reader = RecordingFrames(40), FrameReader(0, FrameCache(cache_path))
    list(reader.read_frames(create_task(frames)))
    frames.decoded.clear()
    list(reader.read_frames(create_task(frames)))
    assert set(range(5, 40)) - set(frames.decoded) == {16, 32}


def test_cache_is_anonymous_and_exists_only_for_shared_frames():
    tasks = [create_task(RecordingFrames(1), digest) for digest in "aba"]
    with create_frame_cache(tasks[:2], 2) as path:
        assert path is None
    with create_frame_cache(tasks, 2) as path:
        status = Path(path).stat()
        assert status.st_nlink == status.st_blocks == 0 < status.st_size <= 2 * frame_cache.BYTES_PER_WORKER
    assert open_frame_cache(path) is None


@pytest.mark.parametrize("free_bytes", [-1, 2**23])
def test_cache_fits_in_the_free_memory_of_the_cgroup(monkeypatch, free_bytes):
    monkeypatch.setattr(frame_cache, "read_free_host_bytes", lambda: free_bytes)
    with create_frame_cache([create_task(RecordingFrames(1))] * 2, 2) as path:
        assert Path(path).stat().st_size <= 2**20
        assert (FrameCache(path).read_frame("a", SHAPE, render_frame, range(3, 5)) == render_frame(3)).all()


ERASING_TRACKER_BODY = """
    def update(self, image):
        assert image.any()
        image[:] = 0
        with open("/proc/self/maps") as maps:
            assert "memfd:sotlab-frames" in maps.read()
        return super().update(image)
"""


def test_runs_of_a_job_share_frames_but_not_their_changes(workspace):
    workspace.write_stepping_plugin("mine", ERASING_TRACKER_BODY)
    command = *workspace.write_videos(1), "tracker=mine", "repeats=3", "measures=aor", *FAST_OVERRIDES
    result = workspace.run(*command)
    assert result.tracked_count == 3 and result.read_aor() == {"mine": 1}


def test_plugin_with_a_spare_core_gets_prefetched_frames_and_no_late_read(workspace, two_cores):
    body = """
        def update(self, image):
            assert any(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate())
            time.sleep(0.001)
            return super().update(image)
    """
    workspace.write_stepping_plugin("mine", body, "import threading")
    workspace.run(*workspace.write_videos(1, 40), "tracker=mine", "measures=aor", *FAST_OVERRIDES)
    (path,) = workspace.list_stored_runs()
    assert peek_provenance(path)[UNTRACED] == []
