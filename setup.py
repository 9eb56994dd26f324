"""Stop an installation under an unsupported Python with the remedy, which pip's own error lacks."""

import sys

if sys.version_info[:2] != (3, 14):
    sys.exit(
        f"sotlab needs Python 3.14, not {sys.version.split()[0]}: ONNX Runtime has no build for 3.15 yet.\n"
        "Let uv create a Python 3.14 environment, then repeat the installation in it:\n\n"
        "    python3 -m venv .uv && .uv/bin/pip install uv\n"
        "    .uv/bin/uv venv --seed --python 3.14 && source .venv/bin/activate\n"
    )

from setuptools import setup

setup()
