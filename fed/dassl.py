"""The plug-in. `import fed.dassl` in a CoOp checkout's train.py registers our trainers and config keys there."""

from fed.interop.bridge import install as _install

__all__: list[str] = []

_install()
