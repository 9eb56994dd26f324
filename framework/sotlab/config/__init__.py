"""Option classes, the component registry and plugin discovery, composed by Hydra."""
