"""NeMo-style YAML to a Loader."""
