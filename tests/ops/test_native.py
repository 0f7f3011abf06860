"""The CPU kernels as native code: where they compile, what they fall back to, and what they never depend on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("numba")

from mlpcm_jax import ops
from mlpcm_jax.kernels.native import frame, loader
from mlpcm_jax.metrics import emd
from mlpcm_jax.ops import dispatch

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU")
MODULES = ("native.building", "fps.cpu", "knn.cpu", "chamfer.cpu", "pair_sums.cpu", "fusion.cpu")
PICK = """
import jax, numpy as np
from mlpcm_jax import ops
line = np.arange(9, dtype="f4")[:, None] * np.ones(3, "f4")
pick = jax.jit(lambda points: ops.farthest_point_sample(points, 3))
print(pick(line).tolist(), "mlpcm_fps" in pick.lower(line).as_text(), bool(sys.modules.get("numba")))
"""


def python(code, check=True, **variables):
    command = [sys.executable, "-c", f"import sys\n{code}"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def test_auto_holds_the_kernels_and_an_export_holds_plain_xla():
    def everything(x):
        return ops.farthest_point_sample(x, 4), ops.knn(x, x, 3), ops.chamfer(x, x + 1), ops.normals(x)

    cloud = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    text = jax.jit(everything).lower(cloud).as_text()
    assert all(f"mlpcm_{name}" in text for name in ("tree", "fps", "few_nearest", "chamfer"))
    assert "custom_call" not in jax.export.export(jax.jit(everything))(cloud).mlir_module()
    with pytest.raises(ValueError, match="cannot be exported"):
        jax.export.export(jax.jit(lambda x: ops.knn(x, x, 3, implementation="cpu")))(cloud)


def test_beside_an_accelerator_only_the_cpus_program_holds_the_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "accelerator", lambda: "gpu")
    monkeypatch.setattr(dispatch, "_matches_reference", lambda *_: True)
    line = np.arange(57, dtype=np.float32).reshape(19, 3)
    traced = jax.jit(lambda points: ops.farthest_point_sample(points, 3)).trace(line)
    for_cuda, for_cpu = (traced.lower(lowering_platforms=(name,)) for name in ("cuda", "cpu"))
    assert "mosaic_gpu" in for_cuda.as_text()
    assert "mlpcm_fps" not in for_cuda.as_text()
    assert "mlpcm_fps" in for_cpu.as_text()
    assert for_cpu.compile()(line).tolist() == [0, 18, 9]


@pytest.mark.parametrize("setting", [jax.disable_jit, jax.enable_x64])
def test_jaxs_settings_change_nothing(setting, random):
    def everything(a, b):
        searches = ops.farthest_point_sample(a, 4, 9, 2), ops.ball_query(a, b, 1.0, 3), ops.chamfer(a, b, (9, None))
        return searches, emd(a, b)

    clouds = random.normal(size=(2, 20, 3)).astype(np.float32)
    wanted = everything(*clouds)
    with setting(True):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), everything(*clouds), wanted)


@pytest.mark.thorough
def test_the_property_tests_pass_with_bounds_checks():
    files = [str(Path(__file__).with_name(name)) for name in ("test_cpu_kernels.py", "test_fusion.py")]
    python(
        f"import pytest; sys.exit(pytest.main(['-qx', '-n0', '-pno:cacheprovider', *{files}]))", NUMBA_BOUNDSCHECK="1"
    )


def test_bounds_checks_catch_a_vector_that_overhangs():
    code = """
import jax, numpy as np
from mlpcm_jax.kernels.native import frame
from mlpcm_jax.kernels.native import lanes
from mlpcm_jax.kernels.native import loader
def copy(call, number, worker):
    lanes.store(frame.floats(call, 1), 0, lanes.load(frame.floats(call, 0), 0))
    return 0
loader.load(target := loader.custom_call("copy", copy))
for size in (16, 15):
    run = jax.jit(lambda x: loader.launch(target, [1], 1, [x], [((16,), "f4")])[0])
    print(run(np.ones(size, "f4")).sum(), flush=True)
"""
    done = python(code, check=False, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR="")
    assert done.stdout.split() == ["16.0"]
    assert "CPU kernel failed" in done.stderr


@pytest.mark.skipif("+avx512f" not in loader._target()[1], reason="other tests already run without AVX-512")
@pytest.mark.thorough
def test_the_kernels_are_right_with_avx2_alone():
    files = [str(Path(__file__).with_name(name)) for name in ("test_cpu_kernels.py", "test_fusion.py")]
    chosen = "300-300-7 or 65-15-1 or 90-600 or 273 or 63-130 or 300-lion or 3-45-33 or elementwise"
    code = f"import pytest; sys.exit(pytest.main(['-qx', '-n0', '-pno:cacheprovider', '-k', '{chosen}', *{files}]))"
    python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")


@pytest.mark.thorough
def test_every_kernel_compiles_for_arm():
    code = f"""
import llvmlite.binding as llvm
from mlpcm_jax.kernels.native import compiler
from mlpcm_jax.kernels.native import loader
from mlpcm_jax.kernels.native import threads
from mlpcm_jax.ops import cpu
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1")
for name in {MODULES}:
    cpu.module(name)
units = [({{"task": task}}, threads.KERNEL_GLUE) for task in loader._tasks.values()]
for entries, glue in [*units, ({{"serve": threads.serve, "assist": threads.assist}}, threads.RUNNER_GLUE)]:
    print(compiler.object_file(entries, glue, machine, avx512=False)[18])
"""
    assert python(code).stdout.split() == ["183"] * 9  # The machine in an ELF header.


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="a process cannot be held to one core here")
def test_results_do_not_depend_on_the_number_of_threads():
    code = """
import hashlib, os
if os.environ["WORKERS"] == "1":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import jax, numpy as np
from mlpcm_jax import metrics
from mlpcm_jax import ops
from mlpcm_jax.ops import fusion
from mlpcm_jax.kernels.native import loader
loader.cores = lambda: int(os.environ["WORKERS"])
random = np.random.default_rng(0)
a, b = (random.normal(size=(2, 30_000, 3)) * 8).round().astype("f4") / 40  # Full of ties.
results = [ops.knn(a, b, k) for k in (1, 5, 20)], ops.farthest_point_sample(a, 99), ops.chamfer(a, b)
results += (jax.value_and_grad(metrics.emd)(a[:900], b[:900]),)
layer = jax.grad(lambda w: jax.nn.silu(a.reshape(3, -1, 3) @ w).sum())
results += (jax.jit(lambda w: fusion.call("auto", layer, w))(b[:40].T),)
print([hashlib.sha256(np.asarray(x)).hexdigest()[:8] for x in jax.tree.leaves(results)])
"""
    assert python(code, WORKERS="1").stdout == python(code, WORKERS="7").stdout


def test_the_cache_spares_numba_and_survives_damage(tmp_path):
    python(PICK)
    shutil.copytree(os.environ["NUMBA_CACHE_DIR"], tmp_path, dirs_exist_ok=True)
    assert python(PICK, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == "[0, 8, 4] True False"
    for file in tmp_path.glob("mlpcm_fps*"):
        file.write_bytes(file.read_bytes()[:-500] + bytes(500))
    assert python(PICK, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == "[0, 8, 4] True True"


def test_the_kernels_run_where_nothing_can_be_written_and_there_is_no_compiler():
    done = python(PICK, NUMBA_CACHE_DIR=f"{os.devnull}/cache", PATH="", PYTHONDONTWRITEBYTECODE="1")
    assert done.stdout.strip() == "[0, 8, 4] True True"


@pytest.mark.parametrize("missing", ["numba", "llvmlite"])
def test_an_install_without_numba_takes_xla(missing):
    assert python(f"sys.modules['{missing}'] = None\n{PICK}").stdout.strip() == "[0, 8, 4] False False"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        ("XLA_FFI_ExecutionStage stage;\n", "XLA_FFI_ExecutionStage stage;\n  void* more;\n"),
        ("int64_t rank;", "int32_t rank;"),
        ("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", ""),
    ],
)
def test_another_call_frame_is_not_known(old, new):
    header = loader._HEADER.read_text()
    assert frame.is_known(header)
    assert not frame.is_known(header.replace(old, new))


def test_an_unknown_call_frame_takes_xla_and_says_so():
    change = "from mlpcm_jax.kernels.native import frame\nframe.MAJOR = 7\n"
    done = python(change + PICK + "ops.knn(line, line, 2, implementation='cpu')", check=False)
    assert done.stdout.strip() == "[0, 8, 4] False False"
    assert done.stderr.count("take the slower XLA path") == 1
    assert "KernelUnavailable: jaxlib" in done.stderr
