"""Quantised weights on their way into a model: rounded here, or in the layouts of other tools."""
