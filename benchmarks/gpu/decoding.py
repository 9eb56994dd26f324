"""The ceiling of decoding alone. This runs in a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import cv2

from benchmarks.gpu.injected.rates import measure_rate
from sotlab.utils.processes import get_cpu_count

FRAMES_PER_THREAD = 16


def measure_decoders(directory: str, device: str, seconds: float) -> dict[str, float]:
    """Return the frames per second of each decoder on the JPEG files in `directory`, over `seconds` each."""
    paths, thread_count = sorted(map(str, Path(directory).glob("*.jpg"))), get_cpu_count()
    cv2.setNumThreads(1)

    def decode_on_thread(index: int) -> float:
        chunk = (paths * 2)[index % len(paths) :][:FRAMES_PER_THREAD]
        return measure_rate(lambda: all(cv2.imread(path) is not None for path in chunk), len(chunk), seconds)

    with ThreadPoolExecutor(thread_count) as executor:
        rates = {f"OpenCV on {thread_count} cores": sum(executor.map(decode_on_thread, range(thread_count)))}
    if device == "cuda" and find_spec("torchvision"):
        try:
            rates["nvJPEG"] = _measure_nvjpeg(paths, seconds)
        except (ImportError, RuntimeError) as error:  # torchvision may be built without it
            print(f"nvJPEG is unavailable: {error}")
    return rates


def _measure_nvjpeg(paths: list[str], seconds: float) -> float:
    import torch
    from torchvision.io import decode_jpeg, read_file

    def decode_batch() -> None:
        decode_jpeg([read_file(path) for path in paths], device="cuda")
        torch.cuda.synchronize()

    return measure_rate(decode_batch, len(paths), seconds)
