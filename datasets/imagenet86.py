"""The 86 ImageNet classes on which BRFL measures natural shift: those that ImageNet-A and ImageNet-R share."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from zipfile import BadZipFile

import numpy as np
from open_clip import IMAGENET_CLASSNAMES

from fed import DATASET_REGISTRY, Datum, UserError
from fed.datasets.reading.download import Source
from fed.datasets.reading.record import Record
from fed.datasets.reading.splits import Splits
from fed.utils.progress import progress

from .imagenet import ImageNet, ImageNetA, ImageNetR, ImageNetV2

# Each class's WordNet id, its place among the 1,000 sorted ids, and its label in ImageNet32's files.
_TABLE = """
n01498041:6:446 n01531178:11:387 n01534433:13:389 n01614925:22:398 n01616318:23:399 n01677366:39:464 n01694178:47:472
n01770393:71:603 n01774750:76:608 n01784675:79:611 n01820546:90:411 n01833805:94:415 n01843383:96:417 n01847000:97:418
n01855672:99:420 n01882714:105:213 n01910747:107:647 n01944390:113:653 n01986214:125:620 n02007558:130:425
n02009912:132:426 n02051845:144:439 n02077923:150:14 n02085620:151:173 n02099601:207:125 n02106550:234:64
n02106662:235:211 n02110958:254:143 n02119022:277:62 n02129165:291:190 n02165456:301:622 n02190166:308:629
n02206856:309:630 n02219486:310:224 n02226429:311:631 n02233338:314:634 n02236044:315:635 n02268443:319:639
n02279972:323:643 n02317335:327:225 n02325366:330:188 n02346627:334:13 n02356798:335:53 n02410509:347:165
n02445715:361:44 n02486410:372:137 n02655020:397:455 n02672831:401:223 n02701002:407:265 n02793495:425:683
n02797295:428:258 n02802426:430:908 n02814860:437:733 n02883205:457:817 n02906734:462:851 n02948072:470:591
n02951358:472:239 n02980441:483:701 n03452741:579:227 n03594945:609:269 n03775071:658:871 n03888257:701:942
n04086273:763:219 n04118538:768:876 n04133789:774:751 n04141076:776:355 n04146614:779:962 n04147183:780:221
n04275548:815:600 n04310018:820:263 n04347754:833:247 n04389033:847:250 n04591713:907:831 n07695742:932:975
n07697313:933:993 n07697537:934:885 n07714990:937:737 n07718472:943:743 n07720875:945:735 n07734744:947:746
n07749582:951:320 n07753592:954:323 n07768694:957:326 n09472597:980:362 n09835506:981:954 n12267677:988:327
"""
WORDNET_IDS, PLACES, LABELS_AT_32 = zip(*(entry.split(":") for entry in _TABLE.split()), strict=True)
_SIDE = 32


class _WithShifts(Record):
    """Adds the ImageNet-A, -V2 and -R images of the 86 classes as shifted test sets."""

    def shifted_sets(self) -> dict[str, list[Datum]]:
        sources = {"a": (ImageNetA, WORDNET_IDS), "v2": (ImageNetV2, PLACES), "r": (ImageNetR, WORDNET_IDS)}
        return {name: self._shifted(*source) for name, source in sources.items()}

    def _shifted(self, variant: type[Record], folders: tuple[str, ...]) -> list[Datum]:
        dataset, labels = variant.at(self.home.parent), {folder: label for label, folder in enumerate(folders)}
        found = [(Path(item.impath).parent.name, item) for item in dataset.test]
        _require_all(folders, {folder for folder, _ in found}, dataset.images)
        return [replace(item, label=labels[folder]) for folder, item in found if folder in labels]


@DATASET_REGISTRY.register()
class ImageNet86(_WithShifts, ImageNet):
    """The 86 ImageNet classes of BRFL at full size, with its A, V2 and R streams."""

    title, class_count = "imagenet86", len(WORDNET_IDS)

    def class_folders(self, images: Path) -> dict[str, str]:
        present = super().class_folders(images)
        _require_all(WORDNET_IDS, set(present), images)
        return {folder: present[folder] for folder in WORDNET_IDS}

    def stored_shots(self, shots: int, seed: int) -> None:
        """None, because CoOp's few-shot caches in this folder cover all 1,000 classes."""


@DATASET_REGISTRY.register()
class ImageNet32(_WithShifts):
    """The same 86 classes at 32 px (Chrabaszcz et al. 2017), as in COTE. The A, V2 and R streams keep their size."""

    title = "imagenet32"
    folder, image_dir = "imagenet32", ""
    downloadable = False
    sources = (
        Source("https://image-net.org (downsampled, 32x32)", ("train_data_batch_1..10[.npz]", "val_data[.npz]")),
    )
    draws_val_shots = False
    _training_files: ClassVar[int] = 10

    def read(self) -> Splits:
        names = [*(f"train_data_batch_{number + 1}" for number in range(self._training_files)), "val_data"]
        files = [self._find(name) for name in names]
        *batches, test = map(_items_in, progress("Reading ImageNet32", "file", files, delay=1))
        return {"train": [item for batch in batches for item in batch], "val": test, "test": test}

    def _find(self, name: str) -> Path:
        """The file of this name, plain or .npz, which unpacking may have put one folder down."""
        patterns = (f"{folder}{name}{suffix}" for suffix in (".npz", "") for folder in ("", "*/"))
        if file := next((found for pattern in patterns for found in self.home.glob(pattern)), None):
            return file
        raise UserError(f"{self.home} holds no {name}; `fedprompt data download {self.title}` says where it is")


class _ArrayUnpickler(pickle.Unpickler):
    """Builds only NumPy arrays, so that the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        builders = [("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")]
        builders += [("numpy.core.multiarray", "_reconstruct"), ("numpy.core.multiarray", "scalar")]
        if (module.replace("._core.", ".core."), name) not in builders:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def _items_in(path: Path) -> list[Datum]:
    ours = {int(theirs): label for label, theirs in enumerate(LABELS_AT_32)}
    try:
        with path.open("rb") as file:
            stored = np.load(file) if path.suffix == ".npz" else _ArrayUnpickler(file, encoding="latin1").load()
            labels, images = np.asarray(stored["labels"]), stored["data"].reshape(-1, 3, _SIDE, _SIDE)
        kept = np.flatnonzero(np.isin(labels, list(ours)))
        pixels = np.ascontiguousarray(images[kept].transpose(0, 2, 3, 1))
    except (pickle.UnpicklingError, BadZipFile, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a file of ImageNet32 ({error}); download it again") from error
    names = [IMAGENET_CLASSNAMES[int(place)] for place in PLACES]
    return [
        Datum(f"{path.name}/{at}", ours[labels[at]], classname=names[ours[labels[at]]], pixels=image)
        for at, image in zip(kept, pixels, strict=True)
    ]


def _require_all(folders: tuple[str, ...], present: set[str], images: Path) -> None:
    if missing := [folder for folder in folders if folder not in present]:
        raise UserError(f"{images} lacks the class folder {missing[0]}, one of BRFL's 86; unpack the images again")
