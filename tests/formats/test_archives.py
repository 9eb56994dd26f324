"""Results in zip and tar archives."""

import io
import tarfile
import zipfile
from contextlib import suppress

import pytest

import sotlab
from sotlab.formats import listing
from tests.datasets.helpers import create_dataset, get_aor_by_tracker, get_diagnostic, list_errors
from tests.support import BOX_ROW, write_lines

EXACT_ROWS, HALF_ROWS = f"{BOX_ROW}\n{BOX_ROW}\n", f"{BOX_ROW}\n10,10,20,10\n"
CORRUPT = "corrupt or truncated"


def write_archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    files = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:" + {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])) as archive:
        for name, content in files.items():
            info = content if isinstance(content, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = 0 if info is content else len(content)
            archive.addfile(info, None if info is content else io.BytesIO(content))
    return path


def create_link(name, target, kind=tarfile.SYMTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return {name: info}


@pytest.fixture
def evaluate_roots(tmp_path):
    write_lines(tmp_path / "d/a/groundtruth.txt", BOX_ROW, BOX_ROW)
    dataset = create_dataset("folder", tmp_path / "d")
    components = {
        "protocol": sotlab.create("protocol", "ope"),
        "measures": {"aor": sotlab.create("measure", "aor")},
    }
    return lambda *roots: sotlab.evaluate(dataset, results=roots, store=tmp_path / "store", **components)


@pytest.mark.parametrize("suffix", ["zip", "ZIP", "tar", "tgz", "tar.gz", "tar.xz", "tar.bz2", "tar.zst"])
@pytest.mark.parametrize("member", ["a.txt", "T/a.txt", "./T/a.txt", "T\\a.txt", "results/T/a.txt"])
def test_archive_counts_as_a_directory(tmp_path, evaluate_roots, suffix, member):
    path = write_archive(
        tmp_path / f"r/T.{suffix}", {member: HALF_ROWS, "__MACOSX/T/._a.txt": "x", "plot.png": "x"}
    )
    assert get_aor_by_tracker(evaluate_roots(path)) == {"T": 0.75}
    assert get_aor_by_tracker(evaluate_roots(path.parent)) == {"T/T" if "results" in member else "T": 0.75}


def test_nested_archive_and_several_trackers_are_read(tmp_path, evaluate_roots):
    inner = write_archive(tmp_path / "B.zip", {"B/a.txt": HALF_ROWS}).read_bytes()
    outer = write_archive(tmp_path / "all.tar", {"X/a.txt": EXACT_ROWS, "B.zip": inner})
    assert get_aor_by_tracker(evaluate_roots(outer)) == {"X": 1, "B": 0.75}


def test_unpacked_archive_and_checkpoint_are_not_opened(tmp_path, evaluate_roots):
    write_lines(tmp_path / "r/T/a.txt", BOX_ROW, BOX_ROW)
    write_lines(tmp_path / "r/T.zip", "no archive")
    write_lines(tmp_path / "r/T/net.pth.tar", "no archive")
    scoreboard = evaluate_roots(tmp_path / "r")
    assert (get_aor_by_tracker(scoreboard), list_errors(scoreboard)) == ({"T": 1}, [])


def test_new_version_replaces_the_cached_one(tmp_path, evaluate_roots):
    for text, aor in ((EXACT_ROWS, 1), (HALF_ROWS, 0.75)):
        assert get_aor_by_tracker(evaluate_roots(write_archive(tmp_path / "T.zip", {"a.txt": text}))) == {
            "T": aor
        }
    assert len(list((tmp_path / "store").rglob("a.txt"))) == 1


@pytest.mark.parametrize("suffix", ["zip", "tar.gz", "tar.xz"])
def test_truncated_archive_excludes_only_its_tracker(tmp_path, evaluate_roots, suffix):
    intact, truncated = (
        write_archive(tmp_path / f"r/{name}.{suffix}", {"a.txt": EXACT_ROWS}) for name in "TU"
    )
    truncated.write_bytes(truncated.read_bytes()[:60])
    for roots, code in (([tmp_path / "r"], "invalid_archive"), ([intact, truncated], "invalid_results_root")):
        scoreboard = evaluate_roots(*roots)
        assert get_aor_by_tracker(scoreboard) == {"T": 1}
        assert f"U.{suffix}: {CORRUPT}" in get_diagnostic(scoreboard, code).message
    with pytest.raises(sotlab.InputError, match=CORRUPT):
        evaluate_roots(truncated)


def test_error_names_the_archive_member(tmp_path, evaluate_roots):
    with pytest.raises(sotlab.InputError, match=r"T\.zip/a\.txt, row 2"):
        evaluate_roots(write_archive(tmp_path / "T.zip", {"T/a.txt": f"{BOX_ROW}\noops\n"}))


@pytest.mark.parametrize("suffix", ["zip", "tar"])
@pytest.mark.parametrize("name", ["../out.txt", "T/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_member_outside_the_directory_is_rejected(tmp_path, evaluate_roots, suffix, name):
    with pytest.raises(sotlab.InputError, match=r"member .*out\.txt is outside"):
        evaluate_roots(
            write_archive(tmp_path / f"T.{suffix}", {"a.txt": EXACT_ROWS, name.format(tmp_path): EXACT_ROWS})
        )
    assert [path.name for path in tmp_path.rglob("*.txt")] == ["groundtruth.txt"]


def test_links_are_not_followed_out_of_the_archive(tmp_path, evaluate_roots):
    (tmp_path / "elsewhere").mkdir()
    links = create_link("B/a.txt", "X/a.txt", tarfile.LNKTYPE) | create_link("C", str(tmp_path / "elsewhere"))
    scoreboard = evaluate_roots(
        write_archive(tmp_path / "all.tar", {"X/a.txt": EXACT_ROWS, **links, "C/a.txt": HALF_ROWS})
    )
    assert get_aor_by_tracker(scoreboard) == {"X": 1, "B": 1, "C": 0.75}
    assert list((tmp_path / "elsewhere").iterdir()) == []


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_size_limit_includes_nested_archives(tmp_path, evaluate_roots, monkeypatch, suffix):
    monkeypatch.setattr(listing, "MAX_UNPACKED_BYTES", 2**20)
    inner = write_archive(tmp_path / f"inner.{suffix}", {"a.txt": "0" * 400_000}).read_bytes()
    with pytest.raises(sotlab.InputError, match=r"\b1 MB"):
        evaluate_roots(write_archive(tmp_path / "all.zip", {f"{name}.{suffix}": inner for name in "ABC"}))
    assert not list((tmp_path / "store").rglob("*.txt"))


@pytest.mark.parametrize("suffix", ["tar.gz", "tar.xz", "tar.bz2", "zip"])
def test_bit_flip_never_changes_the_score(tmp_path, evaluate_roots, suffix):
    path = write_archive(tmp_path / f"T.{suffix}", {"a.txt": "10,10,20,20\n10,10,20,15.625\n"})
    content = path.read_bytes()
    for offset in range(0, len(content), 2):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with suppress(sotlab.InputError):
            assert get_aor_by_tracker(evaluate_roots(path)) == {"T": 15.625 / 40 + 0.5}


@pytest.mark.parametrize("damage", [lambda content: content[:1100], lambda content: bytes(len(content))])
def test_tar_without_end_marker_raises(tmp_path, evaluate_roots, damage):
    path = write_archive(tmp_path / "T.tar", {"a.txt": EXACT_ROWS, "b.txt": EXACT_ROWS})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sotlab.InputError, match=CORRUPT):
        evaluate_roots(path)


def test_invalid_nested_archive_or_root_excludes_only_itself(tmp_path, evaluate_roots):
    outer = write_archive(
        tmp_path / "all.tar", {"X/a.txt": EXACT_ROWS, "X/logs.zip": "no archive", "Y.zip": "no archive"}
    )
    (tmp_path / "empty").mkdir()
    scoreboard = evaluate_roots(
        outer, tmp_path / "empty", write_archive(tmp_path / "Z.zip", {"../a.txt": EXACT_ROWS})
    )
    assert get_aor_by_tracker(scoreboard) == {"X": 1}
    codes = sorted(error.code for error in list_errors(scoreboard))
    assert codes == ["invalid_archive", "invalid_results_root", "invalid_results_root"]
    assert f"all.tar/Y.zip: {CORRUPT}" in get_diagnostic(scoreboard, "invalid_archive").message


def test_unsupported_formats_are_reported(tmp_path, evaluate_roots):
    for path in ("T/a.txt", "U.rar", "V/a.xlsx"):
        write_lines(tmp_path / "r" / path, BOX_ROW, BOX_ROW)
    assert get_diagnostic(evaluate_roots(tmp_path / "r"), "skipped_results").message.endswith(": U.rar, V.")


def test_invalid_utf8_name_excludes_only_its_archive(tmp_path, evaluate_roots):
    write_archive(tmp_path / "r/good.zip", {"a.txt": EXACT_ROWS})
    bad = write_archive(tmp_path / "r/bad.zip", {"é/a.txt": EXACT_ROWS})
    bad.write_bytes(bad.read_bytes().replace("é".encode(), b"\xc3("))
    scoreboard = evaluate_roots(tmp_path / "r")
    assert get_aor_by_tracker(scoreboard) == {"good": 1}
    assert f"bad.zip: {CORRUPT}" in get_diagnostic(scoreboard, "invalid_archive").message


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_corrupt_stream_excludes_only_its_archive(tmp_path, evaluate_roots, method):
    write_lines(tmp_path / "r/U/a.txt", EXACT_ROWS)
    with zipfile.ZipFile(tmp_path / "r/T.zip", "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        archive.writestr("a.txt", HALF_ROWS)
    assert get_aor_by_tracker(evaluate_roots(tmp_path / "r")) == {"T": 0.75, "U": 1}
    content = (tmp_path / "r/T.zip").read_bytes()
    stream_start = 30 + len("a.txt")
    (tmp_path / "r/T.zip").write_bytes(content[:stream_start] + b"\xff" * 12 + content[stream_start + 12 :])
    scoreboard = evaluate_roots(tmp_path / "r")
    assert get_aor_by_tracker(scoreboard) == {"U": 1}
    assert f"T.zip: {CORRUPT}" in get_diagnostic(scoreboard, "invalid_archive").message


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize(
    "links",
    [
        create_link("B/a.txt", "../X/a.final"),
        create_link("B/a.txt", "X/a.final", tarfile.LNKTYPE),
        create_link("B/a.txt", "latest") | create_link("B/latest", "../X/a.txt"),
        create_link("B", "X") | create_link("X/up", ".."),
    ],
    ids=["symbolic", "hard", "chain", "directory"],
)
def test_link_is_read_as_its_target(tmp_path, evaluate_roots, suffix, links):
    files = {"X/a.final": HALF_ROWS, **links, "X/a.txt": HALF_ROWS, "notes.md": "after the links"}
    files |= create_link("checkpoints", "/elsewhere")
    assert get_aor_by_tracker(evaluate_roots(write_archive(tmp_path / f"all.{suffix}", files))) == {
        "X": 0.75,
        "B": 0.75,
    }


def test_zip_link_is_read_as_its_target(tmp_path, evaluate_roots):
    with zipfile.ZipFile(tmp_path / "T.zip", "w") as archive:
        link = zipfile.ZipInfo("a.txt")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, "a.final")
        archive.writestr("a.final", HALF_ROWS)
    assert get_aor_by_tracker(evaluate_roots(tmp_path / "T.zip")) == {"T": 0.75}


@pytest.mark.parametrize(
    ("name", "target"), [("B/a.txt", "gone"), ("B/a.txt", "a.txt"), ("B_0.5", "../outside")]
)
def test_link_to_missing_member_raises(tmp_path, evaluate_roots, name, target):
    with pytest.raises(sotlab.InputError, match=f"member {name} is a link"):
        evaluate_roots(
            write_archive(tmp_path / "all.tar", {"X/a.txt": EXACT_ROWS, **create_link(name, target)})
        )


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text(EXACT_ROWS)])
def test_damaged_cache_is_rebuilt(tmp_path, evaluate_roots, damage):
    archive = write_archive(tmp_path / "T.zip", {"a.txt": HALF_ROWS})
    evaluate_roots(archive)
    damage(next((tmp_path / "store").rglob("a.txt")))
    assert get_aor_by_tracker(evaluate_roots(archive)) == {"T": 0.75}
