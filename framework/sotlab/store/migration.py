"""Translating the provenance and manifests that earlier versions stored. Their files stay unchanged.

The modules of protocols cannot be listed here: their `_target_` is hashed into the input key.
"""

from typing import Any

from sotlab.store.keys import ORIGINAL_DECODER
from sotlab.worker.specs import serialize_spec

# Add a line whenever the class behind a `_target_` moves.
MOVED_MODULES = {
    "sotlab.drift.recover.parts": "sotlab.drift.recover",
    "sotlab.drift.segment.parts": "sotlab.drift.segment",
    "sotlab.drift.thesis.grabcut": "sotlab.drift.thesis.correctors",
    "sotlab.drift.thesis.rpn": "sotlab.drift.thesis.correctors",
    "sotlab.trackers.foreign.pysot": "sotlab.worker.adapters",
    "sotlab.trackers.foreign.pytracking": "sotlab.worker.adapters",
    "sotlab.trackers.foreign.trax": "sotlab.trackers.trax",
    "sotlab.trackers.got10k": "sotlab.worker.adapters",
    "sotlab.trackers.sam2.full": "sotlab.trackers.sam2.tracker",
    "sotlab.trackers.siamese.dasiamrpn": "sotlab.trackers.siamese.variants",
    "sotlab.trackers.siamese.nanotrack": "sotlab.trackers.siamese.variants",
    "sotlab.trackers.siamese.siamrpnpp": "sotlab.trackers.siamese.variants",
}


def migrate_provenance(provenance: dict[str, Any]) -> dict[str, Any]:
    """Return `provenance` with a decoder, and with its specs as they are serialised now."""
    specs = {name: provenance[name] for name in ("tracker", "drift", "defaults") if provenance.get(name)}
    if provenance.get("behaviour", 0) < 2:  # secrets were not masked
        for name, spec in specs.items():
            specs[name] = spec | serialize_spec({key: spec[key] for key in spec if key != "_target_"})
    return {"decoder": ORIGINAL_DECODER} | provenance | _rename_targets(specs)


def migrate_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Return a stored manifest's `content` in the current form. Old keys are like "library name#hash"."""
    dependencies = []
    for key, digest in content.get("facts", {}).items():
        kind, _, name = key.partition(" ")
        name = name.rpartition("#")[0] if key in content["members"] else name
        dependencies.append([(kind, name, content["members"].get(key, [])), digest])
    return {"dependencies": dependencies} | content


def _rename_targets(value: Any) -> Any:
    if isinstance(value, list):
        return [_rename_targets(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {key: _rename_targets(item) for key, item in value.items()}
    module, _, name = str(value.get("_target_")).rpartition(".")
    return renamed | {"_target_": f"{MOVED_MODULES[module]}.{name}"} if module in MOVED_MODULES else renamed
