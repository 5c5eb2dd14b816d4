"""The viewer in Chromium, on an oblique, flipped and transposed grid."""

import shlex
import shutil
from contextlib import contextmanager

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib import colormaps
from playwright.sync_api import expect, sync_playwright

import kinfit
from kinfit.cli.main import main
from kinfit.cohort.review import read_reviews
from kinfit.viewer.server import serve_workspace
from kinfit.viewer.workspace import Workspace
from tests.support.studies import SHAPE, load_nifti

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
TIMEOUT_MS = 180_000  # The first refit with a model may compile its kernels.
MARGIN = 22  # pixels around the image, at zoom 1
VOXEL_SIZE = (1.5, 2.0, 4.0)
# By slice axis, the array axes of the columns and rows, negative if descending, counted from 1.
# Axial: right on the left, anterior at the top. Otherwise superior is at the top, and right or
# anterior on the left. These follow from the affine in conftest.py, not from the viewer.
SCREEN_AXES = {2: (-2, 1), 0: (-2, 3), 1: (1, 3)}
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def open_viewer(browser, tmp_path):
    @contextmanager
    def open_page(directory, source=None):
        errors, urls = [], []
        with serve_workspace(Workspace(directory, source, {}, tmp_path / "drafts")) as url:
            page = browser.new_page(viewport={"width": 1280, "height": 720})
            page.set_default_timeout(TIMEOUT_MS)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: urls.append(request.url))
            page.goto(url)
            wait_for_layer(page, "base", "anatomy" if source else "mask")
            expect(page.locator("#job")).to_be_hidden()
            yield page
            page.close()
        assert errors == []
        assert [other for other in urls if not other.startswith(url)] == []

    return open_page


def wait_for_layer(page, kind, layer):
    expect(page.locator(".plane.large")).to_have_attribute(f"data-{kind}", layer)


def locate_voxel(page, axis, voxel):
    """Return the page coordinates of the centre of `voxel` in the plane normal to `axis`."""
    box = page.locator(f".plane[data-axis='{axis}'] canvas").bounding_box()
    axes = [abs(code) - 1 for code in SCREEN_AXES[axis]]
    sizes = np.array([box["width"], box["height"]])
    scale = ((sizes - 2 * MARGIN) / np.multiply(SHAPE, VOXEL_SIZE)[axes]).min()
    offsets = ((np.add(voxel, 0.5) - np.divide(SHAPE, 2)) * VOXEL_SIZE)[axes]
    return (
        (box["x"], box["y"]) + sizes / 2 + scale * offsets * np.sign(SCREEN_AXES[axis])
    ).tolist()


def select_voxel(page, voxel):
    """Click it in the axial plane, and then in the coronal one."""
    for axis in (2, 0):
        page.mouse.click(*locate_voxel(page, axis, voxel))
    expect(page.locator("#voxel-panel h2")).to_have_text("Voxel {}, {}, {}".format(*voxel))
    expect(page.locator(".plane.large")).to_have_attribute("data-slice", str(voxel[2]))


def drag_through(page, axis, *voxels):
    page.mouse.move(*locate_voxel(page, axis, voxels[0]))
    page.mouse.down()
    for voxel in voxels[1:]:
        page.mouse.move(*locate_voxel(page, axis, voxel))
    page.mouse.up()


def wait_for_voxel_count(page, count):
    expect(page.locator("#region-details .heading span")).to_contain_text(f"{count} voxels,")


def read_pixel(page, voxel):
    """Return the RGB value of the axial canvas in `voxel`, beside the cursor's lines."""
    box = page.locator(".plane.large canvas").bounding_box()
    position = np.subtract(locate_voxel(page, 2, voxel), (box["x"] - 5, box["y"] - 5)).tolist()
    script = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    return page.locator(".plane.large canvas").evaluate(script, position)[:3]


def test_viewer_shows_the_nifti_values_of_a_clicked_voxel(open_viewer, result, study):
    with open_viewer(result, study) as page:
        for axis, labels in {2: "ARPL", 0: "SRIL", 1: "SAIP"}.items():
            spans = page.locator(f".plane[data-axis='{axis}'] span:not(.caption)")
            edges = {span.get_attribute("class"): span.inner_text() for span in spans.all()}
            assert "".join(edges[edge] for edge in ("top", "left", "bottom", "right")) == labels
        page.locator("#opacity").fill("1")
        for voxel in ((6, 9, 0), (19, 3, SHAPE[2] - 1)):
            select_voxel(page, voxel)
            for name, label in {"ktrans": "Ktrans", "vp": "vp"}.items():
                row = page.locator("#voxel-panel tr", has=page.get_by_text(label))
                value, error = map(float, row.locator("td").last.inner_text().split("±"))
                assert value == pytest.approx(load_nifti(result / f"{name}.nii.gz")[voxel], 1e-3)
                assert error == pytest.approx(load_nifti(result / f"{name}_sd.nii.gz")[voxel], 0.05)
            ktrans = load_nifti(result / "ktrans.nii.gz")[voxel]
            expected = colormaps["inferno"](ktrans / float(page.input_value("#window-high")))[:3]
            assert read_pixel(page, voxel) == pytest.approx(np.multiply(expected, 255), abs=5)
            expect(page.locator("#voxel-panel svg")).to_have_count(2)

        page.locator("#map").select_option("status")
        wait_for_layer(page, "overlay", "stored:status")
        expect(page.locator("#categories")).to_contain_text("Poor fit")
        valid_voxel = np.argwhere(load_nifti(result / "status.nii.gz")[..., -1] == 0)[0]
        assert read_pixel(page, (*valid_voxel, SHAPE[2] - 1)) == [0x2A, 0x9D, 0x8F]
        page.locator("#map").blur()

        page.keyboard.press("ArrowLeft")  # towards the patient's right
        expect(page.locator("#voxel-panel h2")).to_contain_text("Voxel 19, 4,")
        page.keyboard.press(".")
        wait_for_layer(page, "base", "frame:1")
        select_voxel(page, (0, 0, 0))
        expect(page.locator("#voxel-panel li")).to_have_text("Not fitted: outside the mask")
        page.get_by_role("tab", name="AIF").click()
        verdict = kinfit.read_record(result)["aif"]["verdict"]
        expect(page.locator("#aif-panel .notice strong")).to_contain_text(verdict["level"])


def test_viewer_saves_the_drawn_voxels(open_viewer, result, study, tmp_path):
    expected = np.zeros(SHAPE, bool)
    with open_viewer(result, study) as page:
        select_voxel(page, (8, 8, 1))
        for key in "[b":
            page.keyboard.press(key)
        expect(page.locator(".region.selected")).to_be_visible()
        drag_through(page, 2, (5, 6, 1), (5, 10, 1), (7, 10, 1))
        expected[5, 6:11, 1] = expected[5:8, 10, 1] = True
        drag_through(page, 0, (8, 3, 0), (8, 5, 0))
        expected[8, 3:6, 0] = True
        page.keyboard.press("o")
        corners = ((11.6, 2.6), (11.6, 5.4), (14.4, 5.4), (14.4, 2.6))
        drag_through(page, 2, *((*corner, 1) for corner in corners))
        expected[12:15, 3:6, 1] = True
        page.keyboard.press("e")
        drag_through(page, 2, (5, 7, 1))
        expected[5, 7, 1] = False
        drag_through(page, 2, (13, 3, 1), (13, 5, 1))
        wait_for_voxel_count(page, expected.sum() - 3)
        page.keyboard.press("Control+z")
        wait_for_voxel_count(page, expected.sum())
        page.get_by_label("Region name").fill("<i>a&b")
        page.keyboard.press("Enter")
        expect(page.locator("#region-details h2")).to_have_text("<i>a&b")

        page.reload()
        page.get_by_role("tab", name="Regions").click()
        wait_for_voxel_count(page, expected.sum())
        median = page.locator("#region-details tbody tr").first.locator("td").nth(1).inner_text()
        page.get_by_label("New directory for the masks").fill(str(tmp_path / "masks"))
        page.get_by_role("button", name="Save masks").click()
        _, path, _, name = shlex.split(page.locator("#saved-regions pre").inner_text())

    np.testing.assert_array_equal(load_nifti(path), expected)
    np.testing.assert_allclose(nib.load(path).affine, nib.load(study / "dce.nii").affine, atol=1e-5)
    analysis = kinfit.analyse(study, aif=result / "aif.csv", roi=path, roi_name=name)
    (region,) = analysis.region_summaries
    np.testing.assert_array_equal(region.indices, np.flatnonzero(expected.ravel(order="F")))
    assert float(median) == pytest.approx(region.statistics["ktrans"].median, rel=5e-3)


def test_viewer_saves_a_refit_that_its_command_reproduces(open_viewer, result, study, tmp_path):
    stored_files = {path.name: path.read_bytes() for path in result.iterdir()}
    with open_viewer(result, study) as page:
        page.get_by_role("tab", name="Refit").click()
        page.locator("[name=model]").select_option("tofts")
        page.locator("[name=aif]").select_option("vessel")
        page.locator("[name=exclude]").fill("20-21")
        page.locator("#start-refit").click()
        expect(page.get_by_role("alert")).to_contain_text("No region is marked as the vessel")
        page.get_by_role("button", name="Brush").click()
        expect(page.locator(".region.selected")).to_be_visible()
        drag_through(page, 2, (17, 13, 0))
        wait_for_voxel_count(page, 5)
        page.get_by_label("Role").select_option("vessel")
        page.get_by_role("tab", name="Refit").click()
        page.locator("#start-refit").click()
        wait_for_layer(page, "overlay", "refit:ktrans")
        page.get_by_role("button", name="Difference").click()
        wait_for_layer(page, "overlay", "difference:ktrans")
        page.get_by_label("New directory for the result").fill(str(tmp_path / "new result"))
        page.get_by_role("button", name="Save result").click()
        command = shlex.split(page.locator("#saved-refit pre").inner_text())

    assert {path.name: path.read_bytes() for path in result.iterdir()} == stored_files
    record = kinfit.read_record(tmp_path / "new result")
    assert (record["model"], record["aif"]["kind"]) == ("tofts", "vessels")
    assert record["settings"]["exclude"]["value"] == [20, 21]
    rerun = CliRunner().invoke(main, [*command[1:-1], str(tmp_path / "rerun")])
    assert rerun.exit_code == 0, rerun.output
    assert kinfit.read_record(tmp_path / "rerun") == record
    for name in ("ktrans.nii.gz", "status.nii.gz", "roi.csv"):
        saved_bytes = (tmp_path / "new result" / name).read_bytes()
        assert (tmp_path / "rerun" / name).read_bytes() == saved_bytes, name


def test_viewer_reviews_a_cohort_without_sources(open_viewer, cohort):
    manifest, directory = cohort
    with open_viewer(directory) as page:
        expect(page.locator("#study-list .name")).to_have_text(["second", "<b>first", "third"])
        expect(page.locator("#voxel-panel .empty")).to_contain_text("--source")
        page.get_by_label("Review comment").fill("moved <i>twice")
        page.get_by_role("button", name="Reject", exact=True).click()
        expect(page.locator("h1")).to_have_text("<b>first")
        page.get_by_role("button", name="Accept", exact=True).click()
        expect(page.locator("#review-count")).to_have_text("0 to review")
        page.keyboard.press("j")
        expect(page.locator("#placeholder")).to_contain_text("The fit of third failed")

    assert read_reviews(directory)["<b>first", ""].decision == "accepted"
    table = kinfit.run_batch(manifest, directory, report=False, jobs=1).table
    assert "rejected,moved <i>twice" in table.read_text()
