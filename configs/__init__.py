"""The training presets, as TOML files."""
