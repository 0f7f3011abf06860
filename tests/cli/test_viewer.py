"""`mlpcm view`, used through headless Chromium."""

import io
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from conftest import imread

import mlpcm_jax as mj

playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("viser")
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def address(tmp_path):
    mj.io.write_points(tmp_path / "mine.pcd", np.random.default_rng(0).random((777, 3)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", "from mlpcm_jax.cli import main; main()", "view", "mine.pcd", f"--port={port}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(re.search(r"http://127\.0\.0\.1:\d+", line)[0] for line in server.stdout if "browser" in line)
        finally:
            server.kill()


@pytest.fixture
def page(address):
    with playwright.sync_playwright() as driver:
        flags = [*QUIET, "--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = driver.chromium.launch(executable_path=BROWSER, args=flags)
        page = browser.new_page(viewport={"width": 800, "height": 640})
        page.set_default_timeout(90_000)
        page.goto(address)
        yield page
        browser.close()


@pytest.mark.skipif(not BROWSER, reason="it needs Chromium on the PATH")
def test_every_control_changes_what_is_shown_and_downloaded(page, tmp_path):
    def shows(text):
        page.get_by_text(re.compile(text)).first.wait_for()

    def control(label):
        return page.locator(f"xpath=//label[normalize-space()='{label}']/following::input[not(@type='hidden')][1]")

    def download():
        with page.expect_download() as started:
            page.get_by_role("button", name="Download").click()
        started.value.save_as(path := tmp_path / started.value.suggested_filename)
        return trimesh.load_mesh(path) if path.suffix == ".glb" else mj.io.read_points(path)

    def after(label, value, wanted):
        control(label).fill(str(value))
        control(label).press("Enter")
        page.wait_for_timeout(300)
        assert any(np.allclose(download(), wanted, atol=1e-4) for _ in range(5))

    shows("777 points")
    np.testing.assert_array_equal(download(), mj.io.read_points(tmp_path / "mine.pcd"))
    scene = imread(io.BytesIO(page.screenshot(path=tmp_path / "points.png")))[220:, :440, :3]
    assert (np.ptp(scene, axis=-1) > 0.2).sum() > 500  # Coloured pixels, clear of the panel and the notices.

    control("Shape").click()
    page.get_by_role("option", name="generated").click()
    shows("2,048 points")
    chair = mj.load("chair")
    after("Seed", 5, chair.sample(1, 5)[0])
    after("Steps", 1, shape := chair.sample(1, 5, 1)[0])
    after("Variation", 0.5, chair.vary(shape, 0.5)[0])
    after("Variation", 0, shape)
    after("Interpolation", 0.5, shape := chair.interpolate(shape, chair.sample(1, 1, 1)[0], 21)[10])

    control("Mesh").check(force=True)
    shows(r"[\d,]+ faces")
    np.testing.assert_allclose(download().bounds, [shape.min(0), shape.max(0)], atol=0.08)
    page.screenshot(path=tmp_path / "mesh.png")
    control("Mesh").uncheck(force=True)

    (tmp_path / "bad.ply").write_text("not a cloud")
    trimesh.creation.box().export(tmp_path / "box.obj")
    for name, text in (("bad.ply", "cannot read ./bad.ply"), ("box.obj", "15,000 points")):
        page.locator("input[type=file]").set_input_files(tmp_path / name)
        shows(text)
