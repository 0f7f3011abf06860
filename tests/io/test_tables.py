"""Text tables as people save them."""

import tracemalloc

import numpy as np
import pytest

from mlpcm_jax.io import read_points

POINTS = np.array([[0.5, -1.25, 3], [500123.456, 5200000.789, -0.001], [7, 8.5, 9], [-2.5e-3, 0, 1234.5], [1, 2, 3.5]])


def table(separator=",", before="", after="", row="{x}|{y}|{z}", decimal=".", end="\n"):
    cells = [[repr(value).replace(".", decimal) for value in point] for point in POINTS.tolist()]
    rows = [
        row.format(x=x, y=y, z=z, i=i, id=1001 + 3 * i).replace("|", separator) for i, (x, y, z) in enumerate(cells)
    ]
    return before + end.join(rows) + after


VARIATIONS = {
    **{f"separator {s!r}": table(s) for s in (",", ", ", ";", "\t", " ", "   ", " | ")},
    **{f"decimal comma with {s!r}": table(s, decimal=",") for s in (";", "\t", " ")},
    "quoted decimal comma": table(row='"{x}"|"{y}"|"{z}"', decimal=","),
    "thousands": table(";", decimal=",").replace("500123", "500.123").replace("5200000", "5.200.000"),
    "quoted thousands": table(row='"{x}"|"{y}"|"{z}"').replace("500123", "500,123").replace("1234", "1,234"),
    "header": table(before="X,Y,Z\n"),
    "header in another order": table(before="intensity,z,normal_x,X (m),y\n", row="9|{z}|0|{x}|{y}"),
    "header with units": table(" ", before="t [s] x [m] y [m] z [m]\n", row="0.5|{x}|{y}|{z}"),
    "commented header": table(before="//Y,X,Z\n", row="{y}|{x}|{z}"),
    "survey header": table(before="Point,Northing,Easting,Elevation,Code\n", row="{id}|{y}|{x}|{z}|TREE"),
    "ParaView header": table(before='"Pressure","Points:0","Points:1","Points:2"\n', row="0.1|{x}|{y}|{z}"),
    "unknown header": table(before="a,b,c\n"),
    "title": table(before="Scan 12 of 2024, hall B\n\nx,y,z\n"),
    "spreadsheet title and empty rows": table(before="My scan,,\n,,\n", after="\n,,\n", end="\n\n"),
    "count": table(" ", before="5\n", after="\n"),
    "count of each scan": table(" ", before="2\n").replace("\n7.0", "\n3\n7.0"),
    "index": table(row="{i}|{x}|{y}|{z}"),
    "point ids": table(row="{id}|{x}|{y}|{z}"),
    "total": table(before="id,x,y,z\n", row="{i}|{x}|{y}|{z}", after="\nTotal,9,9,9"),
    "title with numbers": table(" ", before="Scan 2024 01 05 hall 3\n"),
    "comment that lists the columns": table(" ", before="# columns: x y z\n#\n", row="{x}|{y}|{z}|0.5"),
    "labels and some codes": table(row="P{i}|{x}|{y}|{z}|TREE").replace("TREE", "", 1),
    "labels": table(row="P{i}|{x}|{y}|{z}"),
    "pandas": table(before=",x,y,z\n", row="{i}|{x}|{y}|{z}"),
    "pandas of an array": table(before=",0,1,2\n", row="{i}|{x}|{y}|{z}"),
    "R row names": table(" ", before='"x" "y" "z"\n', row='"{i}"|{x}|{y}|{z}'),
    "colours": table(" ", row="{x}|{y}|{z}|255|0|10"),
    "trailing separator": table(";", before="x;y;z;\n", row="{x}|{y}|{z}|"),
    "byte-order mark and CRLF": table(before="\ufeffx,y,z\r\n", end="\r\n"),
    "CR": table(end="\r"),
    **{
        f"header {header}": table(before=f"{header}\n", row="7.5|{x}|{y}|{z}")
        for header in ("time,east,north,up", "frame,px,py,pz", "Point,Easting,Northing,Z", "id,posX,posY,posZ")
    },
    "header with a sensor's name": table(before="t,gps_x,gps_y,gps_z,vel_x\n", row="0.5|{x}|{y}|{z}|1"),
    "header with normals first": table(before="nx,ny,nz,X_m,Y_m,Z_m\n", row="0|0|1|{x}|{y}|{z}"),
    "labels with a hash": table(before="name,x,y,z\n", row="#{i}|{x}|{y}|{z}").replace("#1", "A"),
    "a line end in a quoted cell": table(before="x,y,z,note\n", row='{x}|{y}|{z}|"two\nlines"'),
    "a header again": table(before="x,y,z\n").replace("\n7.0", "\nx,y,z\n7.0"),
    "a comment among the rows": table(" ").replace("\n7.0", "\n# second scan\n7.0"),
}


@pytest.mark.parametrize("name", VARIATIONS)
@pytest.mark.parametrize("block", [1, 1000])
def test_variations_give_the_same_points(name, block, tmp_path, monkeypatch):
    """Also where most rows come after those that show the table's form."""
    if block == 1:
        monkeypatch.setattr("mlpcm_jax.io.tables._SAMPLE", max(4, len(VARIATIONS[name].splitlines()) - 2))
        monkeypatch.setattr("mlpcm_jax.io.text.BLOCK_LINES", 1)
    path = tmp_path / "Stühle ü.CSV"
    path.write_text(VARIATIONS[name], "utf-8", newline="")
    np.testing.assert_array_equal(read_points(path), POINTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1,5,2,25,3,75\n", "both its separator and its decimal mark"),
        ("1,05,2,25,3,75\n", "both its separator and its decimal mark"),
        ("1,234;2,345;3,456\n", "decimal comma or a thousands separator"),
        ("1,5;2.5;3\n", "mixes decimal marks"),
        ("0 5 6 7\n1 5 2 9\n2 8 1 1\n", "may be x or a row number"),
        ("1 2 3\n4 5 6\n7 8\n", "line 3 has 2 columns"),
        ("1.5 2.5\n4 5 6\n", "line 1 is an incomplete point"),
        ("1 2 3\n4 five 6\n7 8 9\n", "line 2 has 'five'"),
        ("3\n1 2 3\n", "declares 3 points and has 1"),
        ("1\n1 2 3\n4 5 6\n", "declares 1 points and has 2"),
        ("9000000000\n1 2 3\n", "the limit is"),
        ("x,y,z\n", "no line has three numbers"),
        ("nan nan nan\n", "not finite"),
        ("", "empty"),
        ("about 0.5\t1.5\t2.5\n1.5\t2\t3\n4\t5\t6\n", "line 1"),
        ("#DIV/0!,1.5,2.5\n1.5,2,3\n", "line 1 is an incomplete point"),
        ("a,b,c,d\n1.5,2,3,4\n", "does not say which columns"),
        ("time,x,y\n1.5,2,3\n", "does not say which columns"),
        ("lat,lon,alt\n1.5,2,3\n", "does not say which columns"),
        ("# time a b c\n1.5 2 3 4\n", "does not say which columns"),
        ("a_x,b_x,c_x,y,z\n1.5,2,3,4,5\n", "several sets of axes"),
        ('x,y,z,name\n1,2,3,"a\n4,5,6,b\n7,8,9,c\n', "never closed"),
        ("1 2 3\n".encode("utf-16").decode("latin-1"), "UTF-16"),
    ],
)
def test_ambiguous_or_damaged_text_is_refused(text, message, tmp_path):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(ValueError, match=f"bad.txt.*{message}"):
        read_points(tmp_path / "bad.txt")


def test_a_first_point_that_looks_like_labels_is_kept(tmp_path):
    (tmp_path / "a.csv").write_text("0,1,2\n3.5,4,5\n6,7,8\n")
    assert read_points(tmp_path / "a.csv").tolist() == [[0, 1, 2], [3.5, 4, 5], [6, 7, 8]]


def test_missing_values_are_dropped_and_counted(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z\n1,,3\n1,2,3\nnan,nan,nan\n4,,6\n")
    with pytest.warns(UserWarning, match="dropped 3 of 4"):
        assert read_points(tmp_path / "a.csv").tolist() == [[1, 2, 3]]


def test_rows_that_are_commented_out_are_counted(tmp_path):
    (tmp_path / "a.csv").write_text("1,2,3\n#4,5,6\n7,8,9\n")
    with pytest.warns(UserWarning, match="left out 1 rows"):
        assert read_points(tmp_path / "a.csv").tolist() == [[1, 2, 3], [7, 8, 9]]


@pytest.mark.parametrize("suffix", ["xyz", "csv", "ply", "pcd", "obj", "off"])
def test_text_takes_little_more_memory_than_its_points(suffix, tmp_path, random, monkeypatch):
    monkeypatch.setattr("mlpcm_jax.io.text.BLOCK_LINES", 1000)
    for module in ("ply", "pcd"):
        monkeypatch.setattr(f"mlpcm_jax.io.{module}._MOST_HEADER_BYTES", 1000)
    cloud, path = random.uniform(-100, 100, (40_000, 3)).round(4), tmp_path / f"a.{suffix}"
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    header = {
        "ply": f"ply\nformat ascii 1.0\nelement vertex 40000\n{axes}end_header",
        "pcd": "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 40000\nDATA ascii",
        "off": "OFF\n40000 0 0",
    }.get(suffix, "")
    np.savetxt(
        path,
        cloud,
        {"obj": "v %.4f %.4f %.4f", "csv": "%.4f;%.4f;%.4f"}.get(suffix, "%.4f"),
        header=header,
        comments="",
    )
    if suffix == "csv":
        path.write_text(path.read_text().replace(".", ","))
    tracemalloc.start()
    found, peak = read_points(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, cloud)
    assert peak < 4 * path.stat().st_size
