import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright

import landgauge
from tests.rasters import square

NAMES = ["<script>document.title='run'</script>", "=1+1", "Forêt d'Écouves", '"$\\frac{$", 森']
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def written(site, model, tmp_path, report):
    def write(zones, names):
        landgauge.map(site / "scene.tif", tmp_path / "map.tif", model=model)
        return report(tmp_path / "map.tif", zones, "EPSG:32632", {"Name": names})

    return write


def strips(count):
    return [
        square(0, place * 300 / count - 200_000, 20 + 37 * place % 170, 300 / count, size=1) for place in range(count)
    ]


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def test_names_stay_text_in_the_csv(written, tmp_path):
    written(strips(4), NAMES)
    with (tmp_path / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["zone"] for row in rows] == [NAMES[0], "'=1+1", *NAMES[2:]]
    assert {(row["allometry"], row["interval_covers"]) for row in rows} == {
        ("uncalibrated (published formula)", "height error only")
    }


def test_the_page_works_offline_keeps_names_as_text_and_sorts(written, tmp_path, page):
    result, problems = written(strips(4), NAMES), []
    page.on("pageerror", problems.append)
    page.on("requestfailed", problems.append)
    page.goto((tmp_path / "report.html").as_uri())
    names = page.locator("tbody td:first-child")
    assert (names.all_text_contents(), page.title()) == (NAMES, "Carbon by zone: zones.gpkg")
    assert "Uncalibrated" in page.locator(".figure").first.text_content()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True] * 4
    ascending = [row["zone"] for row in sorted(result["zones"], key=lambda row: row["carbon_t"])]
    for expected in (ascending, ascending[::-1]):
        page.get_by_role("button", name="Carbon (t C)").click()
        assert names.all_text_contents() == expected
    assert not problems


def test_a_long_table_is_shown_in_parts_and_printed_whole(written, tmp_path, page):
    written(strips(250), [f"Stand {place}" for place in range(250)])
    page.goto((tmp_path / "report.html").as_uri())
    shown = page.locator("tbody tr:visible")
    assert shown.count() == 200
    page.emulate_media(media="print")
    assert shown.count() == 250
    page.emulate_media(media="screen")
    page.click("#more")
    assert shown.count() == 250
