"""The suites, in the order in which they run. Each is a module with `run(session)`."""

SUITES = (
    "decode",
    "prefill",
    "heavy",
    "bookkeeping",
    "scale",
    "layers",
    "compressed",
    "sweep",
    "operators",
    "engine",
    "records",
    "spill",
    "model",
    "engines",
    "quality",
    "stores",
)
