"""Federated prompt learning for CLIP, with adaptation at test time.

The names in `__all__` and the module `fed.dassl` are public. Anything with a leading underscore is private.
"""

from pathlib import Path as _Path

# In a checkout, trainers/, datasets/ and configs/ lie beside this package; a wheel puts them inside it.
if not (_Path(__file__).parent / "trainers").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.text import Prompt
from fed.data.dataset import DatasetBase, Datum
from fed.federation.trainer import Classes, Trainer
from fed.predict.predictor import Prediction, Predictions, Predictor
from fed.settings.options import Option
from fed.settings.registry import ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY
from fed.testtime.adapter import Adapter, Deployed, Stream
from fed.utils.errors import UserError

__all__ = [
    "ADAPTER_REGISTRY",
    "DATASET_REGISTRY",
    "TRAINER_REGISTRY",
    "Adapter",
    "Backbone",
    "Batch",
    "Classes",
    "DatasetBase",
    "Datum",
    "Deployed",
    "Option",
    "Prediction",
    "Predictions",
    "Predictor",
    "Prompt",
    "Stream",
    "Trainer",
    "UserError",
]
