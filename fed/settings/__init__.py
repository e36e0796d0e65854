"""Config keys and their checks, presets, and the registries that find methods and datasets by name.

Nothing here imports torch, until a registry is asked for a class.
"""

# The modules that other packages may import.
__all__ = [
    "config",
    "dassl_keys",
    "dataset_names",
    "extensions",
    "keys",
    "options",
    "registry",
    "stages",
    "values",
    "yaml_files",
]
