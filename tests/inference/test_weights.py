import hashlib
from http.server import BaseHTTPRequestHandler

import pytest

import sotlab
from sotlab.inference.weights import WeightFile
from sotlab.utils.errors import InputError
from sotlab.worker.specs import resolve_target
from tests.support import serve_http

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path == "/disconnect":
            return
        self.send_response({"/missing": 404, "/moved": 302}.get(self.path, 200))
        self.send_header("Location", "/model")
        is_page = self.path in ("/page", "/moved")
        self.send_header("Content-Type", "text/html" if is_page else "application/octet-stream")
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[: 1000 if self.path == "/truncated" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with serve_http(FileHandler) as instance:
        instance.requested_paths = []
        yield instance


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_file_is_downloaded_once_with_progress(server, tmp_path, capsys, sha256):
    file = WeightFile("net/model.pth", f"{server.url}/model", sha256)
    assert file.fetch(tmp_path) == file.fetch(tmp_path) == tmp_path / "net/model.pth"
    assert (tmp_path / "net/model.pth").read_bytes() == CONTENT
    assert server.requested_paths == ["/model"]
    assert "100%" in capsys.readouterr().err


def test_redirect_is_followed(server, tmp_path):
    assert WeightFile("model.pth", f"{server.url}/moved", SHA256).fetch(tmp_path).read_bytes() == CONTENT


def test_existing_file_is_not_overwritten(server, tmp_path):
    (tmp_path / "model.pth").write_bytes(b"custom")
    assert WeightFile("model.pth", f"{server.url}/model", SHA256).fetch(tmp_path).read_bytes() == b"custom"
    assert server.requested_paths == []


@pytest.mark.parametrize(
    ("url_path", "sha256"),
    [("/model", "0" * 64), ("/missing", None), ("/page", None), ("/truncated", None), ("/disconnect", None)],
)
def test_failed_download_leaves_no_file_and_names_the_url_and_path(server, tmp_path, url_path, sha256):
    with pytest.raises(InputError) as caught:
        WeightFile("model.pth", server.url + url_path, sha256).fetch(tmp_path)
    message = str(caught.value)
    assert server.url + url_path in message and str(tmp_path / "model.pth") in message and "\n" not in message
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["dasiamrpn", "dasiamrpn_otb", "siamrpnpp", "siamrpnpp_otb"])
def test_weights_in_a_drive_directory_name_its_page(tmp_path, name):
    file = resolve_target(sotlab.spec("tracker", name)).weight_file
    assert file.url is None
    with pytest.raises(InputError, match=r"https://drive\.google\.com/drive/folders/\S+"):
        file.fetch(tmp_path)
