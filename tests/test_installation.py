import runpy
import sys
import tomllib

import pytest

from tests.support import ROOT


def test_installing_under_another_python_says_what_to_do(monkeypatch):
    supported = (ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f"=={supported}.*"
    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match=f"uv venv --seed --python {supported}"),
    ):
        patch.setattr(sys, "version_info", (3, 15, 1))
        runpy.run_path(str(ROOT / "setup.py"))
