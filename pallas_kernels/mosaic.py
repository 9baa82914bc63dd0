"""What all Mosaic GPU kernels share."""

from typing import Any

type Ref = Any  # memory or a barrier, inside a kernel
