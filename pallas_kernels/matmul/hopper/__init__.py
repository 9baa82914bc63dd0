"""Dense products for capability 9.x, whose epilogues take the place of a memory-bound pass."""

TILE = 256  # rows and columns of the result that a cluster forms at a time
