import hashlib
import http.server
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from conftest import ROOT

import mlpcm_jax as mj
from mlpcm_jax.cli import main

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["mlpcm_jax"] = sys.modules["flax"] = None
import jax, numpy
program = jax.export.deserialize(bytearray(open("sampler", "rb").read()))
numpy.save("shapes.npy", program.call(numpy.uint32(7)))
"""


def test_an_exported_sampler_runs_without_the_package(tmp_path):
    main(["export", str(tmp_path / "sampler"), "--count=2", "--steps=1"])
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    gaps = np.abs(np.load(tmp_path / "shapes.npy") - mj.load("chair").sample(2, seed=7, steps=1))
    assert np.median(gaps) < 1e-3


def test_one_export_can_serve_every_platform():
    program = jax.export.deserialize(bytearray(mj.load("chair").export(platforms=("cpu", "cuda", "tpu"))))
    assert program.platforms == ("cpu", "cuda", "tpu")
    assert program.out_avals[0].shape == (1, 2048, 3)


@pytest.fixture
def hub():
    """A stand-in for the Hub on this machine, which holds one file."""
    content = (ROOT / "mlpcm_jax/shipped/lila.safetensors").read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = self.path in ("/us/ours/resolve/main/model.safetensors", "/us/ours/resolve/v1/a/b.safetensors")
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(content) * found))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return found

        def do_GET(self):
            self.wfile.write(content * self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_hub_path_is_downloaded_and_a_wrong_one_named(hub, tmp_path):
    pytest.importorskip("huggingface_hub")
    code = """
import mlpcm_jax as mj
print(*(mj.load(path).config.skips for path in ("hf://us/ours", "hf://us/ours@v1/a/b.safetensors")))
mj.load("hf://us/other")
"""
    # The client reads its address when it is imported, so this needs a process of its own.
    kept = {name: value for name, value in os.environ.items() if not name.lower().startswith(("hf_", "http", "all_"))}
    settings = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=kept | settings, capture_output=True, text=True)
    assert result.stdout.split() == ["ss4", "ss4"], result.stderr
    assert "OSError: cannot get model.safetensors of hf://us/other" in result.stderr
