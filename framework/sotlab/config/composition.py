"""Composing the spec of a component from its name, as the command line does."""

import copy
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from sotlab.config import nodes
from sotlab.config.discovery import CONFIG_MODULE, list_built_in_choices, load_choice
from sotlab.config.nodes import MULTI_CHOICE_KINDS, to_config_value
from sotlab.config.source import register_config_source
from sotlab.datasets.base import Combined
from sotlab.utils.errors import InputError
from sotlab.utils.names import make_unknown_name_error
from sotlab.worker import specs
from sotlab.worker.specs import CONFIG_GROUPS, REPLACE_KEY, Spec, instantiate, is_plugin_reference

ROOT_SETTINGS = ("data_root", "weights_root")


def spec(kind: str, name: str, /, **parameters: Any) -> Spec:
    """Describe the component that `kind=name` selects, so that a worker can instantiate it.

    Args:
        kind: The component type, such as "tracker" or "drift".
        name: A built-in component or a plugin.
        **parameters: Overrides of its defaults. Also `data_root`, `weights_root` and `python`, and the
            names of subcomponents, as in `proposals="edgeboxes"`.

    Returns:
        A dict with `_target_` and the arguments, which `evaluate` accepts.

    Example:
        >>> spec("tracker", "gsdt", beta=0)["beta"]
        0
    """
    return compose_specs(kind, [name], **parameters)[name]


def compose_specs(kind: str, names: Iterable[str], /, **parameters: Any) -> dict[str, Spec]:
    """Return the spec of each of `names` of `kind`, with `parameters` as in `spec`."""
    if kind not in CONFIG_GROUPS:
        raise make_unknown_name_error("kind of component", kind, CONFIG_GROUPS)
    names, group = list(names), CONFIG_GROUPS[kind]
    for name in names:
        load_choice(kind, name)
    if kind in ("measure", "protocol") and not parameters and set(names) <= set(list_built_in_choices(group)):
        return {name: nodes.read_built_in_node(kind, name) for name in names}  # composing takes 0.2 s
    override = f"{group}=[{','.join(names)}]" if kind in MULTI_CHOICE_KINDS else f"{group}={names[0]}"
    return {name: _compose_spec(kind, name, override, parameters) for name in names}


def _compose_spec(kind: str, name: str, override: str, parameters: dict[str, Any]) -> Spec:
    """Compose the config with `override`, and return the node of `kind=name` with `parameters` applied."""

    def get_node(config: DictConfig) -> DictConfig:
        group = config[CONFIG_GROUPS[kind]]
        return group[name] if kind in MULTI_CHOICE_KINDS else group

    node = get_node(config := compose_config([override]))
    accepts_any_key = is_plugin_reference({"_target_": node.get("_target_")})  # its worker validates them
    subcomponents = {
        key: value
        for key, value in parameters.items()
        if not accepts_any_key and isinstance(value, str) and _is_subcomponent(node, key)
    }
    for key, choice in subcomponents.items():
        load_choice(key, choice)
    if parameters:
        overrides = [override, *(f"{key}={choice}" for key, choice in subcomponents.items())]
        node = get_node(config := copy.deepcopy(compose_config(overrides)))
    node_keys, objects = list(map(str, node)), {}
    for key, value in parameters.items():
        if key in ROOT_SETTINGS or (key == "python" and "proposals" in subcomponents):
            config[key] = to_config_value(value)
        elif key in subcomponents:
            continue
        elif key not in [*node_keys, "seed", "device"] and not accepts_any_key:
            choices = [other for other in node_keys if not other.startswith("_")]
            raise make_unknown_name_error(f"parameter of {kind}={name}", key, choices)
        elif key in node_keys and key != "seed" and _is_config_value(value):
            node[key] = to_config_value(value)  # before resolution, so that interpolations follow
        else:
            objects[key] = value
            if key in node_keys:
                node[key] = None
    result = resolve_config(node) | objects
    if accepts_any_key and (dict_keys := [key for key, value in objects.items() if isinstance(value, dict)]):
        result[REPLACE_KEY] = dict_keys
    for key, choice in subcomponents.items():
        if resolve_config(config[CONFIG_GROUPS[key]]) not in list(specs.iterate_specs(result))[1:]:
            raise InputError(f"{kind}={name} has no {key}, so {key}={choice!r} has no effect; remove it")
    return result


def _is_subcomponent(node: DictConfig, key: str) -> bool:
    """Return whether `key` selects a component of `node`, as `score` does for a ranker but not for GSDT."""
    return key in CONFIG_GROUPS and (key not in list(node) or OmegaConf.is_interpolation(node, key))


def _is_config_value(value: Any) -> bool:
    return type(value) is not dict and to_config_value(value) is not MISSING


def get_default_trainer() -> dict[str, Any]:
    """Return the default value of the `trainer` group."""
    return resolve_config(compose_config([]).trainer)


def combine_datasets(
    *, datasets: list[str], data_root: str, settings: dict[str, Any], every: int = 1
) -> Combined:
    """Create `dataset=combined` from the names `datasets`, each with its entry in `settings`."""
    names = [datasets] if isinstance(datasets, str) else datasets
    if unknown_names := [name for name in settings if name not in names]:
        raise make_unknown_name_error("part of the combined dataset", unknown_names[0], names)
    parts = {name: spec("dataset", name, data_root=data_root, **settings.get(name, {})) for name in names}
    return Combined(datasets=instantiate(parts), every=every)


def resolve_config(config: DictConfig) -> Any:
    """Convert `config` to plain containers. Raise `InputError` if a mandatory value is missing."""
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} needs a value; add {error.full_key}=...") from None


def compose_config(overrides: list[str]) -> DictConfig:
    """Return the root config with `overrides`. It is cached, so copy it before modifying it."""
    registered = (target for targets in specs.REGISTRY.values() for target in targets.values())
    return _compose_cached(tuple(overrides), (*registered, str(nodes.build_tracker_nodes())))


@lru_cache(maxsize=64)
def _compose_cached(overrides: tuple[str, ...], _plugin_key: tuple[Any, ...]) -> DictConfig:
    register_config_source()
    nodes.store_plugin_nodes()
    running_hydra = GlobalHydra.instance().hydra  # restored, so that this works inside a Hydra application
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module(CONFIG_MODULE):
            return compose("config", list(overrides))
    finally:
        GlobalHydra.instance().hydra = running_hydra
