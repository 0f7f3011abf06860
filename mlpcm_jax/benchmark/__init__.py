"""Times the library on the attached device. `mlpcm benchmark` prints the rows."""
