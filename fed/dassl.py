"""The plug-in. `import fed.dassl` in a CoOp checkout's train.py registers our trainers and config keys there."""

from dassl.engine import TRAINER_REGISTRY as _HOST_TRAINERS

from fed._dassl_bridge import install as _install

__all__: list[str] = []

_install(_HOST_TRAINERS)
