"""Times the library on the attached device. `mlpcm benchmark` prints the rows."""

from mlpcm_jax.benchmark.models import model_rows
from mlpcm_jax.benchmark.operations import operation_rows
from mlpcm_jax.benchmark.timing import Row

__all__ = ["Row", "model_rows", "operation_rows"]
