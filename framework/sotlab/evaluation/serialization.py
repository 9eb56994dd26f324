"""Result files: JSON, with `NaN` and `Infinity` as Python writes them, and the migration of old files.

Only the migration recovers structure from display text.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import msgspec

from sotlab.evaluation.schema import IndexedRecords, TrackerData, build_scores_frame, decode_value
from sotlab.store.entries import RUN, TrackerId
from sotlab.structures.runs import ANCHORS, ONE_PASS
from sotlab.utils.diagnostics import Diagnostic
from sotlab.utils.errors import InputError
from sotlab.utils.files import write_chunks
from sotlab.utils.parsing import read_text

type JsonObject = dict[str, Any]

RESULT_FILE = "result.json"
FORMAT_VERSION = 3
CHUNK_DEPTH = 5  # down to one column of a DataFrame
# The keys of format 2 that were renamed: in a ranking result, in its scoreboard and in a frame preview.
RESULT_KEYS = {"meaning": "ranker_description", "versus": "baseline_comparison", "films": "frame_previews"}
SCOREBOARD_KEYS = {
    "columns": "paper_columns",
    "lengths": "sequence_lengths",
    "tuned_on": "tuning_sequences",
    "method": "tracker_settings",
}
PREVIEW_KEYS = {"why": "reason", "truth": "ground_truth", "answers": "predictions"}
# The codes of format 2's informational notes, by their first words. Other notes become warnings.
INFO_CODES = {
    "fps was measured ": "timing_conditions",
    "Published rows are scored ": "published_credit",
    "Quoted figures are as ": "quoted_figures",
}


def write_result(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` in the current format."""
    write_chunks(path, _encode_chunks({"format": FORMAT_VERSION} | content, CHUNK_DEPTH))


def read_result[T](path: Path, target: type[T], key: str | None = None) -> T:
    """Read the result file or job directory `path` as `target`; with `key`, only that part of it."""
    path = path / RESULT_FILE if path.is_dir() else path
    text = read_text(path)
    try:
        content = json.loads(text)
        if content["format"] == 2:
            content = json.loads("".join(_encode_chunks(_migrate_result(content), CHUNK_DEPTH)))
        if content["format"] == FORMAT_VERSION:
            return msgspec.convert(content[key] if key else content, target, dec_hook=decode_value)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: truncated or invalid result file ({error}); rerun the job") from None
    cause = f"result format {content['format']} is not supported (expected 2 to {FORMAT_VERSION})"
    raise InputError(f"{path}: {cause}; use the sotlab version that wrote it, or rerun the job")


def _encode_chunks(value: Any, depth: int) -> Iterator[str]:
    """Yield the JSON of `value` key by key down to `depth`, which bounds the memory for a large result."""
    if isinstance(value, TrackerData) or is_dataclass(value):
        value = _encode_value(value)
    if not depth or not isinstance(value, dict) or not value:
        yield json.dumps(value, default=_encode_value, separators=(",", ":"))
        return
    for index, (key, child) in enumerate(value.items()):
        yield f"{',' if index else '{'}{json.dumps(key)}:"
        yield from _encode_chunks(child, depth - 1)
    yield "}"


def _encode_value(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.to_json() if isinstance(value, TrackerData) else value.tolist()


def migrate_job(content: JsonObject) -> JsonObject:
    """Convert `content`, a sweep's `job.json` of any release, to the current form."""
    if "ranked_as" not in content:
        return content
    settings = json.dumps(content["ranked_as"]).replace("ranking.score_functions.", "ranking.rankers.")
    errors = [vars(Diagnostic.error("legacy_problem", message)) for message in content["problems"]]
    # `sources` is dropped, since only the sweep that wrote it reads it.
    return content | {"ranking_settings": json.loads(settings), "diagnostics": errors, "sources": {}}


def parse_run_kind(caption: str) -> str:
    """Infer the run kind from the `caption` of a file that predates `run_kind`; empty if it has none."""
    if re.search("protocol (realtime )?anchors", caption):
        return ANCHORS
    return ONE_PASS if "rules vots" in caption else ""


def _rename_keys(content: JsonObject, new_keys: dict[str, str]) -> JsonObject:
    return {new_keys.get(key, key): value for key, value in content.items()}


def _migrate_result(content: JsonObject) -> JsonObject:
    """Convert `content`, a saved scoreboard or ranking result of format 2, to format 3."""
    result = _rename_keys(content, RESULT_KEYS)
    if comparison := result.get("baseline_comparison"):
        comparison["divergences"] = comparison.pop("partings")
    for previews in result.get("frame_previews", {}).values():
        previews[:] = [_rename_keys(preview, PREVIEW_KEYS) for preview in previews]
    return result | {"format": 3, "board": _migrate_scoreboard(content["board"])}


def _migrate_scoreboard(old: JsonObject) -> JsonObject:
    """Add the keys of format 3 to `old`. Loading ignores the obsolete ones."""
    basis, diagnostics = old["basis"], []
    for message in old["notes"]:
        code = next((code for prefix, code in INFO_CODES.items() if message.startswith(prefix)), None)
        create = Diagnostic.info if code else Diagnostic.warning
        diagnostics.append(create(code or "legacy_note", message))
    run_kind = parse_run_kind(f"protocol {basis['protocol']}, rules {basis['rules']}")
    return _rename_keys(old, SCOREBOARD_KEYS) | {
        "setup": basis | {"run_kind": run_kind},
        "data": _migrate_data(old),
        "measures": {
            name: table | {"is_ranked": name in old["ranked"], "is_compared": name in old["compared"]}
            for name, table in old["tables"].items()
        },
        "diagnostics": diagnostics + [Diagnostic.error("legacy_problem", text) for text in old["problems"]],
    }


def _migrate_data(old: JsonObject) -> TrackerData:
    """Build the DataFrames from the fields of `old`, most of which are keyed by label."""
    sequences, basis = old["sequences"], old["basis"]
    drift = [(TrackerId(row.pop("tracker"), RUN, row.pop("drift")), row) for row in old["drift"]]
    ids = {(name, source): TrackerId(name, source) for name, source in old["rows"]}
    ids |= {(key.name, RUN): key for key, _ in drift}
    keys = list(ids.values())

    def index_rows(rows: JsonObject) -> IndexedRecords:
        return [(key, rows[key.label]) for key in keys if key.label in rows]

    def transpose(**columns: JsonObject) -> IndexedRecords:
        return [(k, {name: c[k.label] for name, c in columns.items() if k.label in c}) for k in keys]

    data = TrackerData().update_frames(
        totals=[(key, {name: row[i] for name, row in old["totals"].items()}) for i, key in enumerate(keys)],
        provenance=transpose(run_by=basis["run_by"], digest=old["identities"]),
        contributions=index_rows(old["contributions"]),
        curves=transpose(**old["curves"]),
        attributes=index_rows(old["by_attribute"]),
        timelines=[(k, dict(zip(sequences, row, strict=True))) for k, row in index_rows(old["timelines"])],
        variants=transpose(variant=old["variants"]),
        tuning=index_rows(old["tuning"]),
        seeds=[(ids[row.pop("tracker"), row.pop("source")], row) for row in old["seeds"]],
        timing=[(ids[row.pop("tracker"), row.pop("source")], row) for row in old["timing"]],
        drift=drift,
    )
    if keys:
        values = {name: table["values"] for name, table in old["tables"].items()}
        crashed = [[name in basis["crashes"].get(key.label, ()) for name in sequences] for key in keys]
        data["scores"] = build_scores_frame(keys, sequences, values, crashed)
    return data
