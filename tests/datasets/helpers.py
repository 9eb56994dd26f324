"""Helpers for the tests of datasets and result formats."""

import cv2

import sotlab


def create_dataset(name, root, **parameters):
    return sotlab.create("dataset", name, root=root, **parameters)


def read_image_indices(sequence):
    """Return, for each frame of `sequence`, the index of its image in the call to `write_images`."""
    return [round(image.mean() / 10) for image in sequence.require_frames().read(range(len(sequence)))]


def write_video(path, images, codec="mp4v"):
    """Encode the 64x48 `images` at 30 fps with OpenCV, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 30, (64, 48))
    for image in images:
        writer.write(image)
    writer.release()
    return path


def list_codes(scoreboard):
    return [diagnostic.code for diagnostic in scoreboard.diagnostics]


def list_errors(scoreboard):
    return [diagnostic for diagnostic in scoreboard.diagnostics if diagnostic.is_error]


def get_diagnostic(scoreboard, code):
    """Return the only diagnostic of `scoreboard` with `code`."""
    assert list_codes(scoreboard).count(code) == 1, scoreboard.diagnostics
    return scoreboard.diagnostics[list_codes(scoreboard).index(code)]


def get_aor_by_tracker(scoreboard):
    return {row["tracker"]: row["aor"] for row in scoreboard.summary()}
