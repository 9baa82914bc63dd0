"""Kernels: arrays in, arrays out. Internal; users call `jaxattn`."""
