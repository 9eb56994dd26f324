"""The stand-in's parameters: `base` has the size of OSTrack-256, and `latency` simulates a GPU."""

from types import SimpleNamespace

from lib.test.evaluation.local import local_env_settings

NETWORKS = {
    "base": {"width": 768, "depth": 12, "patch_size": 16, "latency": 0.0},
    "latency": {"width": 16, "depth": 1, "patch_size": 32, "latency": 0.04},
}


def parameters(name: str) -> SimpleNamespace:
    """Return the parameter set `name`."""
    checkpoint = f"{local_env_settings().save_dir}/{name}.pth"
    return SimpleNamespace(network=NETWORKS[name], search_factor=4.0, checkpoint=checkpoint)
