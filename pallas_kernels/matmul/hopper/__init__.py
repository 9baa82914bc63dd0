"""Products for capability 9.x: their main loop, and dense ones whose epilogues replace a pass."""

TILE = 256  # rows and columns of the result that a cluster forms at a time
