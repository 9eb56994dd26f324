"""A reader's actions on a page."""

import csv

from playwright.sync_api import expect


def read_rows(page, selector="#main"):
    """Return the table in `selector` as records, parsed from the tab-separated text that a reader copies."""
    header, *lines = page.locator(f"{selector} table").inner_text().strip().split("\n")
    return [dict(zip(header.split("\t"), line.split("\t"), strict=True)) for line in lines]


def wait_for_chart(page, selector):
    """Scroll to the first chart in `selector`, and return it once it is drawn."""
    chart = page.locator(f"{selector} .chart:visible").first
    chart.scroll_into_view_if_needed()
    expect(chart).to_have_attribute("aria-busy", "false", timeout=30_000)
    page.wait_for_selector("body[aria-busy=false]", state="attached")
    chart.evaluate("node => node.scrollIntoView({block: 'center'})")
    return chart


def read_traces(chart, field):
    """Return `field` of each trace of `chart`, from the bottom layer to the top."""
    return chart.evaluate(f"node => node.data.map(trace => trace.{field})")


def get_screen_position(chart, x, y):
    """Convert the data coordinates `x` and `y` of `chart` to the screen's. Categories count from 0."""
    return chart.evaluate(
        """(node, [x, y]) => {
            const {xaxis, yaxis} = node._fullLayout, box = node.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
        }""",
        [x, y],
    )


def hover_at(chart, x, y):
    """Move the pointer to `x` and `y` in `chart`, and retry, since Plotly drops a move while it draws."""
    for _ in range(100):
        chart.page.mouse.move(0, 0)
        chart.evaluate("node => Plotly.Fx.unhover(node)")
        chart.page.mouse.move(*get_screen_position(chart, x, y))
        chart.page.wait_for_timeout(100)
        if chart.evaluate("node => Boolean(node._hoverdata)"):
            return
    raise AssertionError(f"the chart has no point at x={x}, y={y}")


def click_at(chart, x, y):
    """Click `chart` at `x` and `y`. Plotly clicks the last hovered point, so hover there first."""
    hover_at(chart, x, y)
    chart.page.mouse.click(*get_screen_position(chart, x, y))


def select_in_menu(page, menu, *labels):
    """Check exactly `labels` in `menu`, which is "tracker" or "attribute"."""
    page.click(f"#{menu}-menu summary")
    page.click(f"#{menu}-menu [data-preset=none]")
    for label in labels:
        page.locator(f"#{menu}-menu").get_by_label(label).first.check()
    page.keyboard.press("Escape")


def download_text(page, button):
    """Click `button`, and return the file that `page` downloads."""
    with page.expect_download() as download:
        button.click()
    return download.value.path().read_text(encoding="utf-8-sig")


def download_table(page, selector="#main"):
    """Save the table in `selector` as CSV, and return its records."""
    return list(csv.DictReader(download_text(page, page.locator(f"{selector} .save")).splitlines()))
