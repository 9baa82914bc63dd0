"""Continuous batching over a paged cache. The scheduler and the page pool never touch a device."""
