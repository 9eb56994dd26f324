"""`utils` and `structures` load in a tracker's own interpreter, which may have only NumPy."""

import subprocess

import pytest

from tests.support import ROOT

SOURCE_ROOT = ROOT / "framework"
MODULES_WITH_DEPENDENCIES = {"jit", "mask_kernels", "parsing", "region_files", "validation"}
SCRIPT = """
import importlib, pathlib, sys

source_root, package, *excluded = sys.argv[1:]
sys.path.insert(0, source_root)
for path in pathlib.Path(source_root, "sotlab", package).glob("*.py"):
    compile(path.read_bytes(), str(path), "exec")
    if path.stem not in excluded:
        importlib.import_module(f"sotlab.{package}.{path.stem}")
    print(path.name)
"""


@pytest.mark.parametrize("package", ["utils", "structures"])
def test_package_loads_in_another_interpreter(other_python, package):
    command = [other_python, "-B", "-c", SCRIPT, SOURCE_ROOT, package, *MODULES_WITH_DEPENDENCIES]
    process = subprocess.run(command, capture_output=True, text=True)
    expected = {path.name for path in (SOURCE_ROOT / "sotlab" / package).glob("*.py")}
    assert set(process.stdout.split()) == expected, process.stderr
