"""`mlpcm view`, used through headless Chromium."""

import http.client
import io
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import trimesh
from conftest import imread, street

import mlpcm_jax as mj
from mlpcm_jax.geometry.axes import basis, direction

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewer")
    mj.io.write_points(folder / "road.pcd", street(np.random.default_rng(0), 777)[0])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", "from mlpcm_jax.cli import main; main()", "view", "road.pcd", f"--port={port}"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"127\.0\.0\.1:\d+", server.stdout.readline())[0]
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("it needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        flags = [*QUIET, "--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield driver.chromium.launch(executable_path=BROWSER, args=flags)


class Tab:
    def __init__(self, browser, address, folder):
        self.page, self.folder = browser.new_page(viewport={"width": 900, "height": 720}), folder
        self.page.set_default_timeout(60_000)
        self.page.goto(f"http://{address}")
        self.page.get_by_text("777 points").wait_for()

    def status(self):
        self.page.get_by_text("Working…").wait_for(state="hidden")
        return self.page.get_by_role("status").inner_text()

    def error(self):
        self.status()
        return self.page.get_by_role("alert").inner_text()

    def control(self, label):
        return self.page.get_by_label(label, exact=True)

    def set(self, label, value):
        self.control(label).fill(str(value))
        self.control(label).blur()
        return self.status()

    def press(self, name):
        self.page.get_by_role("button", name=name).click()
        return self.status()

    def open(self, path):
        self.control("Open a file").set_input_files(path)
        return self.status()

    def download(self, kind="PLY"):
        self.control("Format").select_option(label=kind)
        with self.page.expect_download() as started:
            self.press("Download")
        started.value.save_as(path := self.folder / "downloads" / started.value.suggested_filename)
        return path.name, trimesh.load_mesh(path) if "mesh" in kind else mj.io.read_points(path)

    def drawn(self):
        """Which pixels of the scene are not white."""
        return imread(io.BytesIO(self.page.locator("#scene").screenshot()))[..., :3].min(-1) < 0.9


@pytest.fixture
def tab(browser, address, tmp_path):
    yield (opened := Tab(browser, address, tmp_path))
    opened.page.close()


@pytest.fixture(scope="module")
def chair():
    return mj.load("chair")


def test_two_tabs_keep_their_own_shapes(tab, browser, address, tmp_path, chair):
    other = Tab(browser, address, tmp_path)
    tab.set("Seed", 5)
    other.set("Steps", 1)
    for each, name, wanted in (
        (tab, "seed5_steps4", chair.sample(1, 5)),
        (other, "seed0_steps1", chair.sample(1, 0, 1)),
    ):
        file, cloud = each.download("NPY")
        assert file == f"chair_{name}.npy"
        assert each.page.title() == f"chair_{name} · mlpcm-jax"
        np.testing.assert_allclose(cloud, wanted[0], atol=1e-4)
    other.page.close()


def test_a_z_up_file_stands_upright_and_comes_back_in_its_own_frame(tab, tmp_path, chair):
    assert "z up" in tab.status()  # The road.
    shape, turn = chair.sample(1, 4)[0], basis(direction("z"), direction("-y")).T
    mj.io.write_points(tmp_path / "<i>mine.ply", mine := 40 * shape @ turn + 100)
    tab.set("Seed", 4)
    upright = tab.drawn()
    assert "+z up and faces -y" in tab.open(tmp_path / "<i>mine.ply")
    assert (tab.drawn() & upright).sum() > 0.8 * upright.sum() > 1000
    assert tab.page.get_by_role("heading").inner_text() == "<i>mine"
    tab.press("Make variations")
    tab.press("Variation 3")
    name, varied = tab.download()
    assert name.endswith("mine_vary0.3-0-2.ply")
    np.testing.assert_allclose(varied, chair.vary(mine, 0.3, 6)[2], atol=0.05)
    tab.control("Towards").select_option(label="chair_seed4_steps4")
    tab.set("Fraction", 1)
    end = tab.download()[1]  # The size of a shape in other units is known only to a few percent.
    assert end.std(0) == pytest.approx(mine.std(0), rel=0.1)
    end = (end - end.mean(0)) * mine.std(0) / end.std(0) + mine.mean(0)
    assert mj.ops.chamfer(end, mine) < 0.2 * mj.ops.chamfer(varied, mine)
    tab.control("As a mesh").check()
    assert "faces" in tab.status()
    tab.page.screenshot(path=tmp_path / "viewer.png")
    np.testing.assert_allclose(tab.download("STL mesh")[1].bounds, [mine.min(0), mine.max(0)], atol=4)
    tab.open(tmp_path / "<i>mine.ply")
    assert tab.control("Shape").locator("option").all_inner_texts().count("<i>mine_2") == 1


def test_values_out_of_range_are_named(tab):
    tab.set("Seed", 1)
    for label, value, text in (("Steps", 50, "from 1 to 8"), ("Seed", -1, "Seed must be"), ("Seed", 0.5, "whole")):
        tab.set(label, value)
        assert text in tab.error()
        tab.set("Steps", 4)
    tab.set("Strength", 50)
    tab.press("Make variations")
    assert "Strength must be a number from 0 to 1" in tab.error()
    assert tab.download()[0] == "chair_seed1_steps4.ply"


def test_after_a_failure_the_download_is_what_is_named_and_shown(tab, tmp_path, random):
    tab.press("Make variations")
    assert "road is unlike the shapes of chair" in tab.error()
    mj.io.write_points(tmp_path / "few.xyz", few := random.random((5, 3)))
    tab.open(tmp_path / "few.xyz")
    (tmp_path / "bad.ply").write_text("not a cloud")
    tab.open(tmp_path / "bad.ply")
    assert tab.error().startswith("cannot read bad.ply")
    (tmp_path / "odd.bin").write_bytes((random.random((1000, 6)) + np.arange(6) * 9).astype("f4").tobytes())
    tab.open(tmp_path / "odd.bin")
    assert "save it as PLY" in tab.error()
    tab.control("As a mesh").click()
    assert "a mesh needs" in tab.error()
    assert not tab.control("As a mesh").is_checked()
    name, cloud = tab.download("XYZ")
    assert name == "few.xyz"
    np.testing.assert_array_equal(cloud, few)


def test_only_its_own_page_is_answered(address):
    def status(**headers):
        connection = http.client.HTTPConnection(address)
        connection.request("POST", "/start", headers=headers)
        return connection.getresponse().status

    assert status(Origin=f"http://{address}") == 200
    assert status() == status(Origin="http://other.invalid") == status(Origin="null") == 403
    assert status(Origin="http://other.invalid", Host="other.invalid") == 403
