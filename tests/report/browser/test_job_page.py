import time

import numpy as np
import pytest
from playwright.sync_api import expect

import sotlab
from tests.report.browser.actions import (
    click_at,
    download_table,
    download_text,
    get_screen_position,
    hover_at,
    read_rows,
    read_traces,
    select_in_menu,
    wait_for_chart,
)


@pytest.fixture(scope="module")
def otb_report(tmp_path_factory):
    return sotlab.save(sotlab.evaluate("otb"), tmp_path_factory.mktemp("otb"), rounds=10)


def test_the_findings_and_the_glossary_are_on_the_first_screen(open_page, otb_report):
    page = open_page(otb_report)
    expect(page.get_by_text("SiamBAN has the best AUC, 0.696")).to_be_in_viewport()
    expect(page.locator("#main tbody tr").nth(9)).to_be_in_viewport()
    assert page.locator("#main th:not([title]), #attributes th:not([title])").count() == 0
    page.click("#main .glossary summary")
    expect(page.locator("#main").get_by_text("Failure rate: the fraction of frames")).to_be_visible()
    assert page.locator("#attributes th", has_text="OCC").first.get_attribute("title") == "Occlusion"


def test_a_table_sorts_by_number_and_is_saved_as_shown(open_page, otb_report):
    page = open_page(otb_report)
    page.locator("#main").get_by_role("columnheader", name="CLE", exact=True).click()
    errors = [float(row["CLE"]) for row in read_rows(page)]
    assert errors == sorted(errors) and errors[-1] > 40
    page.locator("#main th", has_text="FPS").press("Enter")
    assert float(read_rows(page)[0]["FPS"]) > 60 and read_rows(page)[-1]["FPS"] == "-"
    select_in_menu(page, "tracker", "KCF", "MDNet")
    assert download_table(page) == read_rows(page) and len(read_rows(page)) == 2


def test_the_selection_applies_to_the_whole_page(open_page, otb_report):
    page = open_page(otb_report)
    select_in_menu(page, "tracker", "ATOM", "KCF")
    for attributes in (["OV"], ["OV", "LR"]):
        select_in_menu(page, "attribute", *(f"{name}:" for name in attributes))
        job = sotlab.evaluate("otb", sequences=attributes, published=["ATOM", "KCF"])
        assert [row["AUC"] for row in read_rows(page)] == [f"{value:.3f}" for value in job.totals["auc"]]
        assert (
            "rank interval" not in read_rows(page)[0]
            and not page.get_by_text("has the best AUC").is_visible()
        )
        assert np.shape(read_traces(wait_for_chart(page, "#heat-map"), "z")[0]) == (2, len(job.sequences))
        assert page.locator("#curves .chart:visible").count() == len(attributes)
        assert len(read_traces(wait_for_chart(page, "#curves"), "name")) == 2
        assert page.locator("#sequence-select option").count() == len(job.sequences)
    assert page.locator(
        "#first-tracker option:checked, #second-tracker option:checked"
    ).all_text_contents() == ["ATOM", "KCF"]
    select_in_menu(page, "attribute")
    assert (read_rows(page)[0]["AUC"], read_rows(page)[0]["rank"]) == ("0.667", "8")


def test_every_curve_is_named_keeps_its_style_and_the_best_is_on_top(open_page, otb_report):
    page = open_page(otb_report)
    first, second = wait_for_chart(page, "#curves"), wait_for_chart(page, "#curves figure:nth-child(2)")
    styles = [
        dict(zip(read_traces(chart, "meta"), map(str, read_traces(chart, "line")), strict=True))
        for chart in (first, second)
    ]
    assert styles[0] == styles[1] and len(set(styles[0].values())) == 25
    assert read_traces(first, "name")[-1] == "0.696 SiamBAN"


def test_names_and_curves_link_to_each_other_and_a_chart_zooms_and_saves(open_page, otb_report):
    page = open_page(otb_report)
    page.locator("#main").get_by_text("KCF").click()
    expect(page.locator("#curves h2")).to_be_in_viewport()
    chart = wait_for_chart(page, "#curves")
    opaque = [
        name
        for name, opacity in zip(read_traces(chart, "name"), read_traces(chart, "opacity"), strict=True)
        if opacity == 1
    ]
    assert opaque == ["0.477 KCF"]
    page.click("#clear-focus")
    chart = wait_for_chart(page, "#curves")
    click_at(chart, 0.4, read_traces(chart, "y")[0][8])
    expect(page.locator("#main tr.focused")).to_be_in_viewport()
    assert read_rows(page)[-1]["tracker"] in page.locator("#main tr.focused").inner_text()

    chart = wait_for_chart(page, "#curves")
    page.mouse.move(*get_screen_position(chart, 0.2, 0.9))
    page.mouse.down()
    page.mouse.move(*get_screen_position(chart, 0.6, 0.5), steps=3)
    page.mouse.up()
    assert chart.evaluate("node => node.layout.xaxis.range") == pytest.approx([0.2, 0.6], abs=0.02)
    hover_at(chart, 0.4, read_traces(chart, "y")[0][8])
    page.clock.pause_at(time.time() + 60)  # otherwise a busy machine registers two single clicks
    page.mouse.dblclick(*get_screen_position(chart, 0.4, read_traces(chart, "y")[0][8]))
    page.clock.run_for(500)
    page.clock.resume()
    expect(chart).to_be_in_viewport(ratio=0.9)
    assert chart.evaluate("node => node.layout.xaxis.range") == [0, 1]
    svg = download_text(page, page.get_by_role("button", name="Save as SVG").first)
    assert svg.startswith("<svg") and "0.477 KCF" in svg and "0.696 SiamBAN" in svg


def test_the_heat_map_has_a_scale_on_which_no_failure_is_best(open_page, tmp_path):
    scores = sotlab.evaluate("vot")
    page = open_page(sotlab.save(scores, tmp_path, rounds=0))
    chart = wait_for_chart(page, "#heat-map")
    assert "Failures: darker is better" in chart.locator(".colorbar").text_content()
    assert (read_traces(chart, "zmin"), read_traces(chart, "reversescale")) == ([0], [True])
    assert not np.array(read_traces(chart, "z")[0])[:, -1].any()
    name = read_traces(chart, "x")[0][3].strip()
    click_at(chart, 3, 1)
    expect(page.locator("#sequence-select")).to_be_in_viewport()
    expected = {row["tracker"]: row["failures"] for row in scores.per_sequence() if row["sequence"] == name}
    assert {
        row["tracker"].split()[0]: float(row["Failures"]) for row in read_rows(page, "#sequence-table")
    } == expected


def test_the_page_fits_a_phone_and_follows_the_dark_theme(open_page, otb_report):
    page = open_page(otb_report, width=390, color_scheme="dark")
    assert wait_for_chart(page, "#curves").locator(".legendtext").first.bounding_box()["width"] > 40
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator("#main .scroll").evaluate("node => node.scrollLeft = 2000")
    for cell in (page.locator("#main td").first, page.locator("#main tbody tr").first.locator("td").last):
        assert 0 <= cell.bounding_box()["x"] < 380
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(20, 24, 29)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_printing_keeps_every_column_and_draws_every_chart(open_page, otb_report):
    page = open_page(otb_report)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") == 700
    assert page.locator("#main th").last.bounding_box()["x"] < 690
    assert (
        page.locator(".chart:visible").count() == page.locator(".chart.js-plotly-plot:visible").count() == 5
    )


def test_the_best_five_are_those_on_the_selected_attribute(open_page, otb_report):
    page = open_page(otb_report)
    overall = {row["tracker"] for row in read_rows(page)[:5]}
    select_in_menu(page, "attribute", "LR")
    expected = [row["tracker"] for row in read_rows(page)[:5]]
    page.click("#tracker-menu summary")
    page.click("#tracker-menu [data-preset=best]")
    assert [row["tracker"] for row in read_rows(page)] == expected and set(expected) != overall
