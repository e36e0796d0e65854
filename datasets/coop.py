"""The ten datasets that CoOp (Zhou et al. 2022) uses beside ImageNet."""

from typing import ClassVar

from fed import DATASET_REGISTRY
from fed.datasets.reading import label_files
from fed.datasets.reading.download import Source, drive
from fed.datasets.reading.record import Record, SplitFileRecord
from fed.datasets.reading.splits import Splits, check_images, seeded_split, seeded_val

_VGG = "https://www.robots.ox.ac.uk/~vgg/data"

# Each dataset lists its split file first, or an interrupted download would look like data with no official split.
# The checksums are those that torchvision uses.


class _ClassFolders(SplitFileRecord):
    """A dataset with one folder for each class. `renamed` and `skipped` repeat CoOp's changes to the classes."""

    renamed: ClassVar[dict[str, str]] = {}
    skipped: ClassVar[tuple[str, ...]] = ()

    def read_raw(self) -> Splits:
        return seeded_split(label_files.class_folders(self.images, self.renamed, self.skipped))


@DATASET_REGISTRY.register()
class Caltech101(_ClassFolders):
    """100 kinds of object (Fei-Fei et al. 2004)."""

    title = "caltech101"
    folder, image_dir, split_file = "caltech-101", "101_ObjectCategories", "split_zhou_Caltech101.json"
    renamed = {"airplanes": "airplane", "Faces": "face", "Leopards": "leopard", "Motorbikes": "motorbike"}
    skipped = ("BACKGROUND_Google", "Faces_easy")
    sources = (
        Source(drive("1hyarUivQE36mY6jSomru6Fjd-JzwcCzN"), (split_file,)),
        Source(
            "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
            (image_dir,),
            "caltech-101.zip",
            "3138e1922a9193bfa496528edbbc45d0",
            within="caltech-101/101_ObjectCategories.tar.gz",
        ),
    )


@DATASET_REGISTRY.register()
class DescribableTextures(_ClassFolders):
    """47 textures (Cimpoi et al. 2014)."""

    title = "dtd"
    template = "{} texture."
    folder, image_dir, split_file = "dtd", "images", "split_zhou_DescribableTextures.json"
    sources = (
        Source(drive("1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x"), (split_file,)),
        Source(
            f"{_VGG}/dtd/download/dtd-r1.0.1.tar.gz",
            (image_dir,),
            "dtd-r1.0.1.tar.gz",
            "fff73e5086ae6bdbea199a49dfb8a4c1",
            within="dtd",
        ),
    )


@DATASET_REGISTRY.register()
class EuroSAT(_ClassFolders):
    """10 kinds of land, seen by satellite (Helber et al. 2019)."""

    title = "eurosat"
    template = "a centered satellite photo of {}."
    folder, image_dir, split_file = "eurosat", "2750", "split_zhou_EuroSAT.json"
    renamed = {
        "AnnualCrop": "Annual Crop Land",
        "HerbaceousVegetation": "Herbaceous Vegetation Land",
        "Highway": "Highway or Road",
        "Industrial": "Industrial Buildings",
        "Pasture": "Pasture Land",
        "PermanentCrop": "Permanent Crop Land",
        "Residential": "Residential Buildings",
        "SeaLake": "Sea or Lake",
    }
    sources = (
        Source(drive("1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o"), (split_file,)),
        Source(
            "https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
            "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
            (image_dir,),
            "EuroSAT.zip",
            "c8fa014336c82ac7804f0398fcb19387",
        ),
    )


@DATASET_REGISTRY.register()
class Food101(_ClassFolders):
    """101 dishes (Bossard et al. 2014)."""

    title = "food101"
    template = "a photo of {}, a type of food."
    folder, image_dir, split_file = "food-101", "images", "split_zhou_Food101.json"
    sources = (
        Source(drive("1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"), (split_file,)),
        Source(
            "https://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
            (image_dir,),
            "food-101.tar.gz",
            "85eeb15f3717b99a5da872d97d918f87",
            within="food-101",
        ),
    )


@DATASET_REGISTRY.register()
class OxfordFlowers(SplitFileRecord):
    """102 flowers (Nilsback and Zisserman 2008)."""

    title = "oxford_flowers"
    template = "a photo of a {}, a type of flower."
    folder, image_dir, split_file = "oxford_flowers", "jpg", "split_zhou_OxfordFlowers.json"
    sources = (
        Source(drive("1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT"), (split_file,)),
        Source(
            f"{_VGG}/flowers/102/102flowers.tgz", (image_dir,), "102flowers.tgz", "52808999861908f626f3c1f4e79d11fa"
        ),
    )

    def read_raw(self) -> Splits:
        return seeded_split(label_files.flowers(self.home, self.images))


@DATASET_REGISTRY.register()
class OxfordPets(SplitFileRecord):
    """37 breeds of cat and dog (Parkhi et al. 2012)."""

    title = "oxford_pets"
    template = "a photo of a {}, a type of pet."
    folder, image_dir, split_file = "oxford_pets", "images", "split_zhou_OxfordPets.json"
    sources = (
        Source(drive("1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs"), (split_file,)),
        Source(f"{_VGG}/pets/data/images.tar.gz", (image_dir,), "images.tar.gz", "5c4f3ee8e5d25df40f4fd59a7f44e54c"),
    )

    def read_raw(self) -> Splits:
        lists = self.home / "annotations"
        return seeded_val(
            label_files.pets(lists / "trainval.txt", self.images), label_files.pets(lists / "test.txt", self.images)
        )


@DATASET_REGISTRY.register()
class StanfordCars(SplitFileRecord):
    """196 models of car (Krause et al. 2013)."""

    title = "stanford_cars"
    folder, image_dir, split_file = "stanford_cars", "", "split_zhou_StanfordCars.json"
    downloadable = False
    sources = (
        Source(drive("1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT"), (split_file,)),
        Source("a mirror of https://ai.stanford.edu/~jkrause/car196/ (reported dead)", ("cars_train/", "cars_test/")),
    )

    def read_raw(self) -> Splits:
        home, meta = self.home, self.home / "devkit/cars_meta.mat"
        return seeded_val(
            label_files.cars(home / "devkit/cars_train_annos.mat", home / "cars_train", meta),
            label_files.cars(home / "cars_test_annos_withlabels.mat", home / "cars_test", meta),
        )


@DATASET_REGISTRY.register()
class SUN397(SplitFileRecord):
    """397 scenes (Xiao et al. 2010)."""

    title = "sun397"
    folder, image_dir, split_file = "sun397", "SUN397", "split_zhou_SUN397.json"
    downloadable = False
    sources = (
        Source(drive("1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"), (split_file,)),
        Source(
            "a mirror of https://vision.princeton.edu/projects/2010/SUN/SUN397.tar.gz (reported dead)", ("SUN397/",)
        ),
    )

    def read_raw(self) -> Splits:
        classes = self.home / "ClassName.txt"
        return seeded_val(
            label_files.scenes(self.home / "Training_01.txt", self.images, classes),
            label_files.scenes(self.home / "Testing_01.txt", self.images, classes),
        )


@DATASET_REGISTRY.register()
class UCF101(SplitFileRecord):
    """101 human actions, by the middle frame of each video (Soomro et al. 2012)."""

    title = "ucf101"
    template = "a photo of a person doing {}."
    folder, image_dir, split_file = "ucf101", "UCF-101-midframes", "split_zhou_UCF101.json"
    sources = (
        Source(drive("1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y"), (split_file,)),
        Source(drive("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O"), (image_dir,), "UCF-101-midframes.zip"),
    )

    def read_raw(self) -> Splits:
        lists = self.home / "ucfTrainTestlist"
        return seeded_val(
            label_files.actions(lists / "trainlist01.txt", self.images, lists / "classInd.txt"),
            label_files.actions(lists / "testlist01.txt", self.images, lists / "classInd.txt"),
        )


@DATASET_REGISTRY.register()
class FGVCAircraft(Record):
    """100 variants of aircraft (Maji et al. 2013)."""

    title = "fgvc_aircraft"
    template = "a photo of a {}, a type of aircraft."
    folder, image_dir = "fgvc_aircraft", "images"
    lists = {split: f"images_variant_{split}.txt" for split in ("train", "val", "test")}
    sources = (
        Source(
            f"{_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
            (image_dir, "variants.txt", *lists.values()),
            "fgvc-aircraft-2013b.tar.gz",
            within="fgvc-aircraft-2013b/data",
        ),
    )

    def read(self) -> Splits:
        splits = {}
        for split, name in self.lists.items():
            splits[split] = label_files.aircraft(self.home / name, self.images, self.home / "variants.txt")
            check_images({split: splits[split]}, self.home / name)
        return splits
