"""Starts tracing in each Python interpreter that a tracker launches."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    import launch_sotlab  # noqa: F401

    from sotlab.worker.tracing import start_tracing

    start_tracing()

# Python imports only one `sitecustomize`, so chain to the one that this module shadows.
this_module = sys.modules.pop("sitecustomize")
sys.path[:] = [directory for directory in sys.path if directory != os.path.dirname(__file__)]
try:
    import sitecustomize  # noqa: F401
except ImportError:
    sys.modules["sitecustomize"] = this_module
