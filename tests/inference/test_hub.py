"""Downloads through the real client, from a hub on the loopback interface."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest

from sotlab.drift.proposals.detr import Detr
from sotlab.inference.weights import PINNED_REVISIONS
from sotlab.trackers.sam2.segmenter import MODEL_REPOSITORIES
from tests.support import serve_http

LATEST_COMMIT = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Each file holds the revision that it was requested with."""

    def do_HEAD(self):
        revision = self.path.split("/")[-2]
        self.send_response(200)
        self.send_header("X-Repo-Commit", revision if len(revision) == 40 else LATEST_COMMIT)
        self.send_header("ETag", f'"{revision}"')
        self.send_header("Content-Length", str(len(revision)))
        self.end_headers()
        return revision

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with serve_http(HubHandler) as server:
        yield server.url


def test_first_download_uses_the_pinned_or_given_revision_with_any_timeout(endpoint, tmp_path):
    pytest.importorskip("transformers")
    code = """
from sotlab.trackers.sam2.segmenter import find_model_files
for model in ("tiny", "tiny@v2", "someone/model"):
    print(find_model_files(model)[1].read_text())
"""
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
    variables = (
        os.environ
        | timeouts
        | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert output.split() == [PINNED_REVISIONS[MODEL_REPOSITORIES["tiny"]], "v2", "main"]


def test_every_default_model_is_pinned():
    assert PINNED_REVISIONS.keys() == {*MODEL_REPOSITORIES.values(), Detr.model}
