"""The loops of ground segmentation, compiled by Numba. Lengths are metres.

Points fall into the cells of a grid that widens with range, as the scan lines spread. All is decided from each cell's
lowest and highest point, so the order of the rows never matters. A region is a square of cells, with a plane.
"""

from typing import Any

import numpy as np

from mlpcm_jax.runtime.compiled import compiled

CELL = 0.12  # The side of a cell at the sensor.
_WIDENING = 0.0085  # The grid is laid over x / ∛(1 + this · range²), so at 20 m a cell is 0.2 by 0.4.
_REGION = 6  # Cells along a side.
_REGIONS = 64  # Along a side of the grid, which then reaches 100 m.
_SIDE = _REGION * _REGIONS
_AROUND = tuple(row * _SIDE + column for row in (-1, 0, 1) for column in (-1, 0, 1))

_ROOF = 1.6  # What is higher above a cell's lowest point may be a ceiling or a canopy, with open ground under it.
_ROUGHNESS = 0.1  # Something stands where a point rises this far above the lowest,
_STEEP = 0.6  # and further at this slope.
_STEP = 0.16  # By which the ground may leave the plane of the region before it, as at a kerb.
_BEND = 0.3  # And the change of slope at which it may go on,
_SHORT_GAP = 1.5  # for this far from the last ground that was seen,
_GENTLE_BEND = 0.12  # and after that.
_HIDDEN_BEND = 0.04  # The same behind something that stands.
_MOST_RISE = 1.3  # Over any gap.
THICKNESS = 0.17  # Above the surface, that still counts as ground.
_THICKNESS_AT_WALLS = 0.035  # The same where something stands.
_DEPTH = 0.4  # Under the surface. What lies deeper is a reflection, or stands on lower ground that is hidden.

# A cell's row: its lowest point, and its highest under the roof.
X, Y, Z, _TOP_X, _TOP_Y, _TOP_Z = range(6)
# A region's row: z = a x + b y + c, the nearest ground that was seen, and whether anything stands since.
_A, _B, _C, _SEEN_X, _SEEN_Y, _BLOCKED = range(6)


def grid_indices(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(N,) float32 each -> each point's index in the flat grid. NumPy's power is vectorised, and Numba's is not."""
    shrink = (1 + _WIDENING * (x * x + y * y)) ** (-1 / 3) / CELL
    row, column = (np.clip(along * shrink + _SIDE / 2, 1, _SIDE - 2).astype(np.int32) for along in (x, y))
    return (row * _SIDE + column).view(np.uint32)


@compiled
def _is_steep(run_x: float, run_y: float, rise: float) -> Any:
    clear = rise - np.float32(_ROUGHNESS)
    return (clear > 0) & (rise < _ROOF) & (clear * clear > np.float32(_STEEP**2) * (run_x * run_x + run_y * run_y))


@compiled
def fill(indices: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple:
    """Each point's cell (N,); and of the C cells that hold any, their rows (C, 6), regions, and whether they are open.

    A cell is open if no point in it or beside it lies steeply above or below its lowest. Cells are in the grid's order.
    """
    number, filled, count = np.zeros(_SIDE * _SIDE, np.uint32), np.empty(len(x) + 1, np.uint32), 0
    for index in indices:
        number[index] = 1
    for index in range(len(number)):  # Without a branch, which would be mispredicted. Cell 0 stands for an empty one.
        filled[count], count = index, count + number[index]
        number[index] *= count
    # Of points at one height, the least x and y are taken, so that their order does not matter.
    cells, cell_of = np.full((count + 1, 6), np.inf, np.float32), np.empty(len(x), np.uint32)
    for i, index in enumerate(indices):
        cell_of[i] = number[index]
        cells[cell_of[i], Z] = min(cells[cell_of[i], Z], z[i])
    cells[:, _TOP_Z] = -np.inf
    for i, j in enumerate(cell_of):
        cells[j, _TOP_Z] = max(cells[j, _TOP_Z], z[i] if z[i] < cells[j, Z] + np.float32(_ROOF) else cells[j, Z])
    for i, j in enumerate(cell_of):
        for at in (X, _TOP_X):
            there = z[i] == cells[j, at + 2]
            cells[j, at] = min(cells[j, at], x[i] if there else np.float32(np.inf))
            cells[j, at + 1] = min(cells[j, at + 1], y[i] if there else np.float32(np.inf))
        cell_of[i] = j - 1

    regions, is_open = np.empty(count, np.int32), np.empty(count, np.bool_)
    for i in range(count):
        row, column = divmod(np.int64(filled[i]), _SIDE)
        regions[i], own, stands = row // _REGION * _REGIONS + column // _REGION, cells[i + 1], False
        for step in _AROUND:
            other = cells[number[filled[i] + step]]
            run_x, run_y = other[_TOP_X] - own[X], other[_TOP_Y] - own[Y]
            near = (step == 0) | (run_x * run_x + run_y * run_y < np.float32(CELL**2))
            stands |= near & _is_steep(run_x, run_y, other[_TOP_Z] - own[Z])
            stands |= _is_steep(other[X] - own[X], other[Y] - own[Y], own[Z] - other[Z])
        is_open[i] = not stands
    return cell_of, cells[1:], regions, is_open


@compiled
def _height(cells: np.ndarray, j: int, planes: np.ndarray, region: int) -> float:
    return cells[j, Z] - (planes[region, _A] * cells[j, X] + planes[region, _B] * cells[j, Y] + planes[region, _C])


@compiled
def _gap(cells: np.ndarray, j: int, planes: np.ndarray, region: int) -> float:
    return np.sqrt((cells[j, X] - planes[region, _SEEN_X]) ** 2 + (cells[j, Y] - planes[region, _SEEN_Y]) ** 2)


@compiled
def _settle(
    cells: np.ndarray,
    own: np.ndarray,
    is_seed: np.ndarray,
    planes: np.ndarray,
    region: int,
    dominant: np.ndarray,
    start: bool,
) -> bool:
    """Takes as seeds those of a region's open cells that continue the plane it was handed, and refits the plane.

    A region to `start` from takes only cells on that plane. The result is whether there were any.
    """
    lowest, least = -1, np.inf
    for j in own:
        gap, height = _gap(cells, j, planes, region), _height(cells, j, planes, region)
        allowed = _STEP + _BEND * min(gap, _SHORT_GAP) + _GENTLE_BEND * max(gap - _SHORT_GAP, 0)
        # Behind something that stands, what rises is likelier its top than the ground.
        highest = _STEP + _HIDDEN_BEND * gap if planes[region, _BLOCKED] > len(own) / 4 else allowed
        is_seed[j] = abs(height) < _ROUGHNESS if start else -1.5 * allowed < height < min(highest, _MOST_RISE)
        if is_seed[j] and height < least:
            lowest, least = j, height
    if lowest < 0:
        return False
    # Sums over the seeds, from the lowest one.
    n = su = sv = sh = uu = uv = vv = uh = vh = 0.0
    for j in own:
        u, v, h = cells[j, X] - cells[lowest, X], cells[j, Y] - cells[lowest, Y], _height(cells, j, planes, region)
        is_seed[j] = is_seed[j] and h - least < _STEP + _BEND * np.sqrt(u * u + v * v)
        if is_seed[j]:
            n, su, sv, sh = n + 1, su + u, sv + v, sh + h
            uu, uv, vv, uh, vh = uu + u * u, uv + u * v, vv + v * v, uh + u * h, vh + v * h
    u, v, h = su / n, sv / n, sh / n
    x, y = cells[lowest, X] + u, cells[lowest, Y] + v
    # The slope also has to lead back to the ground last seen, and to change little where the seeds are one line.
    back_u, back_v = (0.0, 0.0) if start else (x - planes[region, _SEEN_X], y - planes[region, _SEEN_Y])
    uu, uv, vv = uu - n * u * u + back_u**2 + 0.3, uv - n * u * v + back_u * back_v, vv - n * v * v + back_v**2 + 0.3
    uh, vh = uh - n * u * h + back_u * h, vh - n * v * h + back_v * h
    a, b = (vv * uh - uv * vh) / (uu * vv - uv * uv), (uu * vh - uv * uh) / (uu * vv - uv * uv)
    level = planes[region, _A] * x + planes[region, _B] * y + planes[region, _C] + h
    a, b = planes[region, _A] + a - dominant[0], planes[region, _B] + b - dominant[1]
    shrink = min(1.0, _BEND / (np.sqrt(a * a + b * b) + 1e-9))
    a, b = dominant[0] + shrink * a, dominant[1] + shrink * b
    planes[region, _A], planes[region, _B], planes[region, _C] = a, b, level - a * x - b * y
    planes[region, _SEEN_X], planes[region, _SEEN_Y], planes[region, _BLOCKED] = x, y, 0
    return True


@compiled
def grow(cells: np.ndarray, regions: np.ndarray, is_open: np.ndarray, dominant: np.ndarray) -> tuple:
    """Spreads the ground from the `dominant` plane. The result is each region's row (R, 6), and which cells are seeds.

    Regions beside known ground come first, and a gap is crossed only when there are none.
    """
    total = _REGIONS * _REGIONS
    first, standing = np.zeros(total + 2, np.int32), np.zeros(total, np.int32)
    for j in range(len(cells)):
        first[regions[j] + 2] += is_open[j]
        standing[regions[j]] += not is_open[j]
    for region in range(total):
        first[region + 2] += first[region + 1]
    members = np.empty(len(cells), np.int32)
    for j in range(len(cells)):
        if is_open[j]:
            members[first[regions[j] + 1]] = j
            first[regions[j] + 1] += 1

    planes, is_seed = np.full((total, 6), np.inf), np.zeros(len(cells), np.bool_)
    reached, queues, ends, heads = np.zeros(total, np.bool_), np.empty((2, total), np.int32), [0, 0], [0, 0]
    for region in range(total):
        planes[region, _A], planes[region, _B], planes[region, _C] = dominant[0], dominant[1], dominant[2]
        if _settle(cells, members[first[region] : first[region + 1]], is_seed, planes, region, dominant, True):
            reached[region], queues[0, ends[0]] = True, region
            ends[0] += 1
    while heads[0] < ends[0] or heads[1] < ends[1]:
        queue = 0 if heads[0] < ends[0] else 1
        source = queues[queue, heads[queue]]
        heads[queue] += 1
        row, column = divmod(source, _REGIONS)
        for r, c in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            region = r * _REGIONS + c
            if 0 <= r < _REGIONS and 0 <= c < _REGIONS and not reached[region]:
                for i in range(6):
                    planes[region, i] = planes[source, i]
                planes[region, _BLOCKED] += standing[region]
                queue = (
                    0
                    if _settle(
                        cells, members[first[region] : first[region + 1]], is_seed, planes, region, dominant, False
                    )
                    else 1
                )
                reached[region], queues[queue, ends[queue]] = True, region
                ends[queue] += 1
    return planes, is_seed


@compiled
def on_surface(
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    cell_of: np.ndarray,
    cells: np.ndarray,
    regions: np.ndarray,
    is_open: np.ndarray,
    planes: np.ndarray,
    is_seed: np.ndarray,
) -> np.ndarray:
    """(N,) bool. A seed's surface passes through its lowest point, and another cell's is its region's plane."""
    slabs = np.empty((len(cells), 4), np.float32)
    for j, region in enumerate(regions):
        level = planes[region, _C] + (_height(cells, j, planes, region) if is_seed[j] else 0)
        thickness = THICKNESS if is_open[j] else _THICKNESS_AT_WALLS
        known = is_seed[j] or _gap(cells, j, planes, region) < _SHORT_GAP + 0.1 * (abs(cells[j, X]) + abs(cells[j, Y]))
        slabs[j, 0], slabs[j, 1] = planes[region, _A], planes[region, _B]
        slabs[j, 2], slabs[j, 3] = (
            level - (_DEPTH if is_open[j] else _DEPTH / 3),
            level + thickness if known else -np.inf,
        )
    mask = np.empty(len(x), np.bool_)
    for i in range(len(x)):
        j = cell_of[i]
        height = z[i] - slabs[j, 0] * x[i] - slabs[j, 1] * y[i]
        mask[i] = (slabs[j, 2] < height) & (height < slabs[j, 3])
    return mask
