"""GLB files built here from the glTF 2.0 specification's rules."""

import json
import struct

import numpy as np
import pytest
import trimesh

from mlpcm_jax.io import read_points, read_shapes

SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], np.float32)
COMPONENTS = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "uint32": 5125, "float32": 5126}
QUARTER_TURN = [0, 0, 0.5**0.5, 0.5**0.5]  # About Z.


def glb(*arrays, first=None, primitive=None, node=None, mesh=None, **tree):
    """Accessor i reads array i. The first holds the positions of the one primitive, by default a fan."""
    blob, views, accessors = b"", [], []
    for i, array in enumerate(np.atleast_2d(array.T).T for array in arrays):
        views.append({"buffer": 0, "byteOffset": len(blob), "byteLength": array.nbytes})
        kind = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[array.shape[1]]
        accessors.append(
            {"bufferView": i, "componentType": COMPONENTS[array.dtype.name], "count": len(array), "type": kind}
        )
        blob += array.tobytes() + bytes(-array.nbytes % 4)
    accessors[0] = {name: x for name, x in (accessors[0] | (first or {})).items() if x is not None}
    if arrays[0].shape[1] == 4:
        views[0]["byteStride"], accessors[0]["type"] = arrays[0][0].nbytes, "VEC3"
    primitive = {"attributes": {"POSITION": 0}, "mode": 6} | (primitive or {})
    tree = {"scenes": [{"nodes": [0]}], "nodes": [{"mesh": 0} | (node or {})], "accessors": accessors} | tree
    tree |= {"meshes": [{"primitives": [primitive]} | (mesh or {})], "bufferViews": views, "buffers": [{}]}
    text = json.dumps(tree).encode()
    text += b" " * (-len(text) % 4)
    body = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(blob), b"BIN\0") + blob
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def padded(dtype, one):
    return np.pad(SQUARE * one, ((0, 0), (0, 1))).astype(dtype)


def instancing(**attributes):
    return {"extensions": {"EXT_mesh_gpu_instancing": {"attributes": attributes}}}


LIFT = np.float32([[0, 0, 4]])
SPARSE = {"count": 1, "indices": {"bufferView": 1, "componentType": 5121}, "values": {"bufferView": 2}}
SKINNED = {"attributes": {"POSITION": 0, "JOINTS_0": 1, "WEIGHTS_0": 2}}
TURNED = SQUARE[:, [1, 0, 2]] * [-1, 1, 1]
CASES = {
    "normalised shorts": (glb(padded("i2", 32767), first={"normalized": True}, node={"scale": [2, 2, 2]}), 2 * SQUARE),
    "the lowest byte": (glb(padded("i1", -128), first={"normalized": True}), -SQUARE),
    "plain shorts": (glb(padded("u2", 300), extensionsRequired=["KHR_mesh_quantization"]), 300 * SQUARE),
    "sparse": (glb(SQUARE, np.uint8([3]), LIFT, first={"sparse": SPARSE}), [*SQUARE[:3], *LIFT]),
    "sparse alone": (
        glb(SQUARE, np.uint8([3]), LIFT, first={"sparse": SPARSE, "bufferView": None}),
        [*0 * SQUARE[:3], *LIFT],
    ),
    "instances": (
        glb(
            SQUARE,
            np.vstack([0 * LIFT, LIFT]),
            np.float32([[0, 0, 0, 1], QUARTER_TURN]),
            node=instancing(TRANSLATION=1, ROTATION=2) | {"scale": [1, 1, 2]},
        ),
        [*SQUARE, *(TURNED + 2 * LIFT)],
    ),
    "a parent's pose": (
        glb(SQUARE, nodes=[{"children": [1], "rotation": QUARTER_TURN}, {"mesh": 0, "translation": [1, 0, 0]}]),
        TURNED + np.array([0, 1, 0]),
    ),
    "a matrix by columns": (
        glb(SQUARE, node={"matrix": [*np.eye(4)[:3].ravel().tolist(), 5, 6, 7, 1]}),
        SQUARE + np.array([5, 6, 7]),
    ),
    "the default scene": (
        glb(
            SQUARE,
            scene=1,
            scenes=[{"nodes": [0]}, {"nodes": [1]}],
            nodes=[{"mesh": 0}, {"mesh": 0, "scale": [3, 3, 3]}],
        ),
        3 * SQUARE,
    ),
    "a morph target": (
        glb(SQUARE, LIFT.repeat(4, 0), primitive={"targets": [{"POSITION": 1}]}, mesh={"weights": [0.5]}),
        SQUARE + LIFT / 2,
    ),
    "a skin": (
        glb(
            SQUARE,
            np.uint8([[0, 1, 0, 0]] * 4),
            np.float32([[0.25, 0.75, 0, 0]] * 4),
            primitive=SKINNED,
            nodes=[{"mesh": 0, "skin": 0, "scale": [9, 9, 9]}, {}, {"translation": [0, 0, 4]}],
            skins=[{"joints": [1, 2]}],
        ),
        SQUARE + 0.75 * LIFT,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_positions_are_the_specification_s(name, tmp_path):
    (tmp_path / "a.glb").write_bytes(CASES[name][0])
    np.testing.assert_allclose(read_points(tmp_path / "a.glb"), CASES[name][1], atol=1e-6)


@pytest.mark.parametrize(("mode", "corners"), [(4, [0, 1, 2, 0, 2, 3]), (5, [0, 1, 3, 2]), (6, [1, 2, 3, 0])])
def test_every_kind_of_triangles_covers_the_square(mode, corners, tmp_path):
    (tmp_path / "a.glb").write_bytes(glb(SQUARE, np.uint16(corners), primitive={"mode": mode, "indices": 1}))
    cells = np.histogram2d(*read_shapes(tmp_path / "a.glb")[0].T[:2], 3, [(0, 1)] * 2)[0]
    np.testing.assert_allclose(cells, 15_000 / 9, rtol=0.1)


def test_a_scene_that_trimesh_writes(tmp_path):
    scene = trimesh.Scene()
    for seed in range(2):
        pose = trimesh.transformations.random_rotation_matrix(np.random.default_rng(seed).random(3))
        scene.add_geometry(trimesh.creation.cone(1, 2 + seed), transform=pose)
    scene.export(tmp_path / "a.glb")
    np.testing.assert_allclose(
        np.sort(read_points(tmp_path / "a.glb"), 0), np.sort(scene.to_mesh().vertices, 0), atol=1e-6
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            glb(SQUARE, extensionsRequired=["KHR_draco_mesh_compression", "KHR_materials_unlit"]),
            "needs KHR_draco_mesh_compression;",
        ),
        (glb(SQUARE, extensionsRequired=["ACME_folding"]), "ACME_folding"),
        (glb(SQUARE, node={"children": [0]}), "several parents"),
        (glb(SQUARE, first={"count": 400_000_000, "bufferView": None}), "the limit is"),
        (glb(SQUARE, np.uint8([0, 1, 9]), primitive={"indices": 1}), "a vertex that it does not have"),
    ],
    ids=range(5),
)
def test_faults_are_named(content, message, tmp_path):
    (tmp_path / "a.glb").write_bytes(content)
    with pytest.raises(ValueError, match=f"a.glb.*{message}"):
        read_shapes(tmp_path / "a.glb")
