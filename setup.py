"""Install everything under `fed`: the top-level `trainers` and `datasets` belong to CoOp and Hugging Face."""

from setuptools import find_namespace_packages, setup

FOLDERS = {"fed": "fed", "fed.trainers": "trainers", "fed.datasets": "datasets", "fed.configs": "configs"}

setup(
    packages=[
        *FOLDERS,
        *(
            f"{package}.{inner}"
            for package, folder in FOLDERS.items()
            for inner in find_namespace_packages(folder, exclude=["*__pycache__"])
        ),
    ],
    package_dir=FOLDERS,
    package_data={"": ["*.yaml", "*.pyi", "py.typed"]},
)
