"""Layout and interactive filters of report.html, tested in Chromium."""

import os
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from cpift.report.html_report import render_html_report
from cpift.report.run_diff import compute_run_diff, update_prediction_history
from recommendation_helpers import make_run_results

pytestmark = pytest.mark.xdist_group("browser")
MARKUP = '</script><img src=x onerror="document.title=1"><b>&amp;'
TASKS, ROW_COUNT = [f"task {number}" for number in range(20)], 1000
MODELS = "backbone", "probe", "fused", "final", "mixed"


def add_class_labels(results, shift):
    """Use seven labels, with the next label as the wrong prediction. `shift` changes which rows `final` gets wrong."""
    table = results.tables["predictions"]
    is_correct = np.where(table["model"] == "final", (table["example"] + shift) % 10 < 7, table["score"] == 1)
    true_labels = table["example"] % 7
    texts = {"reference": true_labels, "prediction": np.where(is_correct, true_labels, (true_labels + 1) % 7)}
    table = table.assign(**{name: [f"<i>{label}" for label in labels] for name, labels in texts.items()})
    prompts = table["prompt"] + f" {MARKUP} " + "and some more words " * 10
    prompts[table["example"] == 7] += "\nline" * 200
    table = table.assign(
        score=is_correct * 1.0, loss_sum=1.0 + shift, prompt=prompts, file="a.jsonl", row=table["example"] + 1
    )
    return replace(
        results, tables=results.tables | {"predictions": table.assign(id="id" + table["example"].astype(str))}
    )


@pytest.fixture(scope="module")
def opened_report(tmp_path_factory):
    """Yield the page, its load time in seconds, and the URLs that it requested."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CPIFT_REQUIRE_BROWSER") else pytest.skip)("Chromium is not installed")
    directory = tmp_path_factory.mktemp("report")
    results = make_run_results(
        directory, {(task, "test"): (ROW_COUNT, dict.fromkeys(MODELS, 600)) for task in TASKS}, TASKS
    )
    for shift in (1, 0):
        run_diff = compute_run_diff(
            update_prediction_history(add_class_labels(results, shift), directory / "history", directory / "history")
        )
    (directory / "report.html").write_text(render_html_report(add_class_labels(results, 0), run_diff), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page, requests = browser.new_context(offline=True).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        start_time = time.monotonic()
        page.goto((directory / "report.html").as_uri())
        yield page, time.monotonic() - start_time, requests
        browser.close()


def read_table_cells(page, selector):
    return page.eval_on_selector_all(
        f"{selector} tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
    )


def test_large_report_opens_offline_and_escapes_markup(opened_report):
    page, seconds, requests = opened_report
    print(f"opened in {seconds:.2f} s")
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []
    assert page.text_content("#count") == "6,000 matching"
    assert MARKUP in read_table_cells(page, "#wrong-answers")[0][2]
    assert (page.locator("td img, td b:not(td > b:only-child), td i").count(), page.title()) == (0, "cpift: org/model")


def test_recommendation_is_followed_by_chart_of_task_scores(opened_report):
    page = opened_report[0]
    tops = [page.locator(name).bounding_box()["y"] for name in (".recommendation", "#chart", "#changes", "#caveats")]
    assert tops == sorted(tops)
    assert page.locator("#chart figcaption b").all_text_contents() == [*TASKS, "Mean"]
    panel = page.locator("#chart figure").first
    assert panel.locator(".value").all_text_contents() == ["0.0", *["60.0"] * len(MODELS)]
    track, bar, interval = (panel.locator(name).last.bounding_box() for name in (".track", ".bar", ".interval"))
    assert bar["width"] == pytest.approx(0.6 * track["width"], abs=1)
    assert interval["x"] < bar["x"] + bar["width"] < interval["x"] + interval["width"]


def test_long_row_takes_under_a_quarter_of_wrong_answers_panel(opened_report):
    page = opened_report[0]
    row = page.locator("#wrong-answers tbody tr").first
    assert row.text_content().count("\nline") >= 40
    assert row.bounding_box()["height"] < page.locator("#wrong-answers").bounding_box()["height"] / 4


def test_answers_are_filtered_by_task_model_and_text(opened_report):
    page = opened_report[0]
    page.select_option("#task", "task 3")
    page.select_option("#model", "mixed")
    assert page.text_content("#count") == "400 matching"
    page.fill("#search", "ID999")
    assert [row[:2] + row[3:] for row in read_table_cells(page, "#wrong-answers")] == [
        ["task 3", "a.jsonl, row 1000, id id999", "<i>5", "<i>6", "0"]
    ]
    page.select_option("#task", "")
    milliseconds = page.evaluate("() => { const t = performance.now(); applyFilters(); return performance.now() - t }")
    print(f"filtered in {milliseconds:.0f} ms")
    assert page.text_content("#count") == "20 matching"


def test_classification_task_shows_confusion_matrix_and_label_scores(opened_report):
    page = opened_report[0]
    page.select_option("#task", "task 0")
    page.select_option("#model", "mixed")
    # Label 0 has 143 rows, of which 86 are correct. 57 rows of label 6 are predicted as label 0.
    assert read_table_cells(page, "#matrix")[0] == ["<i>0", "86", "57", *[""] * 6]
    assert ["<i>0", "143", "60.1", "60.1", "60.1"] in read_table_cells(page, "#per-label")


def test_changes_since_previous_run_link_to_their_examples(opened_report):
    page = opened_report[0]
    assert "2,000 fixed, 2,000 broken" in page.text_content("#changes")
    page.click("a[data-task='task 5'][data-kind='fixed']")
    assert page.text_content("#count") == "100 matching"
    assert read_table_cells(page, "#wrong-answers")[0][3:6] == ["<i>6", "<i>6", "<i>0"]
