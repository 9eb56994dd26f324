"""The size of the report, the time that it adds to a job, and how fast it is in a browser."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks import inputs
from benchmarks.timing import REFERENCE_ROOT, Row, measure_command

HEADER = ("Work", "Figure")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
CLICKS = {
    "a heading": "#main th:nth-child(6)",
    "a name": "#main tbody tr:nth-child(9) a",
    "a tracker's box": "#tracker-menu input[value='3']",
    "an attribute": "#attribute-menu input[value='1']",
}
LOAD_TIMES_SCRIPT = """[
    performance.getEntriesByName("first-contentful-paint")[0].startTime,
    performance.getEntriesByType("navigation")[0].loadEventEnd,
]"""
TIMED_CLICK_SCRIPT = """async (selector) => {
    const startTime = performance.now();
    document.querySelector(selector).click();
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const painted = performance.now() - startTime;
    await new Promise((done) => setTimeout(done, 50));
    while (document.body.ariaBusy === "true") await new Promise((done) => setTimeout(done, 5));
    return [painted, performance.now() - startTime];
}"""


def measure_rows(directory: Path) -> list[Row]:
    """Return the rows of this table, with temporary files in `directory`."""
    lasot = inputs.write_benchmark(directory / "lasot", trackers=50, sequences=280, frames=685_000)
    jobs = {
        "50 trackers at LaSOT's size, with no frames": lasot,
        "2 trackers on 14 OTB targets": [
            "dataset=otb",
            f"data_root={REFERENCE_ROOT / 'data'}",
            "tracker=[kcf,mosse]",
        ],
        "1 tracker on an MP4 of 30,000 frames": [
            *inputs.write_videos(directory / "v", count=1, length=30_000),
            "tracker=mosse",
        ],
    }
    rows = [
        _measure_writing(description, directory, overrides, directory / f"job{index}")
        for index, (description, overrides) in enumerate(jobs.items())
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        return [
            *rows,
            *_measure_interaction(
                browser.new_page(viewport={"width": 1280, "height": 900}), directory / "job0/report.html"
            ),
        ]


def _measure_writing(description: str, directory: Path, overrides: list[str], output: Path) -> Row:
    """Measure the time that the report adds to a job whose runs are stored."""
    base_seconds, report_seconds = (
        min(
            measure_command(directory, *overrides, f"report={report}", f"hydra.run.dir={output}").seconds
            for _ in range(3)
        )
        for report in (False, True)
    )
    megabytes = (output / "report.html").stat().st_size / 1e6
    return (
        f"The report and figures of {description}",
        f"{megabytes:.1f} MB; they add {report_seconds - base_seconds:.1f} s",
    )


def _measure_interaction(page: Page, path: Path) -> Iterator[Row]:
    page.goto(path.as_uri())
    page.wait_for_selector("body[aria-busy=false]", state="attached")
    shown, ready = page.evaluate(LOAD_TIMES_SCRIPT)
    yield (
        "Open that of 50 trackers",
        f"shown after {shown / 1000:.1f} s, and ready after {ready / 1000:.1f} s",
    )
    for name, selector in CLICKS.items():
        painted, drawn = page.evaluate(TIMED_CLICK_SCRIPT, selector)
        yield f"Click {name}", f"{painted:.0f} ms; with the charts in sight, {drawn:.0f} ms"
