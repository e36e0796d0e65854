"""The YAML files of datasets and trainers."""
