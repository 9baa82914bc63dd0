"""Readers of other people's files. They know bytes and tensors, and nothing of models."""
