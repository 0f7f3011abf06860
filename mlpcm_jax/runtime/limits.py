"""The largest jobs that are taken on. `docs/limits.md` lists them for users."""

FILE_BYTES = 8 * 2**30
FILE_POINTS = 500_000_000
EXPANSION = 200  # How many times its file's size the contents may be, once they pass `SMALL_BYTES`.
SMALL_BYTES = 2**27
RESULT_POINTS = 200_000_000  # In the arrays that one call returns.
SHAPE_POINTS = 10_000_000  # In one generated shape.
WRITTEN_SHAPES = 1_000_000  # By one command.
EDITED_SHAPES = 10_000
EXPORTED_SHAPES = 4096  # By one call of an exported program.
SCORED_SHAPES = 20_000  # In each set.
EXACT_EMD_POINTS = 20_000
NETWORK_POINTS = 500_000  # In a cloud that passes through an autoencoder.
FEWEST_FACES = 100  # Of a mesh's budget.
FACES = 10_000  # Its default.
