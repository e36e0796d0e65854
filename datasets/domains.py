"""The benchmarks of domain generalisation. Domains have Dassl's names, where it has the dataset."""

import os
from pathlib import Path

from fed import DATASET_REGISTRY, Datum
from fed.data.images import Picture
from fed.datasets.reading.domain_layouts import Folders, PickledLists, TextLists
from fed.datasets.reading.domain_record import DomainRecord
from fed.datasets.reading.download import Source, download, drive
from fed.utils.limits import read_within

_VISDA = "https://csr.bu.edu/ftp/visda/2019/multi-source"
_FEDBN = "https://huggingface.co/datasets/Jemary/FedBN_Dataset/resolve/main"
_FEDBN_LISTS = {"train": "{}_train.pkl", "test": "{}_test.pkl"}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


@DATASET_REGISTRY.register()
class PACS(DomainRecord):
    """7 classes as paintings, cartoons, photos and sketches (Li et al. 2017)."""

    title = folder = "pacs"
    site_of_domain = "art_painting", "cartoon", "photo", "sketch"
    layouts = (
        TextLists(
            "Dassl",
            "pacs",
            {"train": "splits/{}_train_kfold.txt", "val": "splits/{}_crossval_kfold.txt"},
            images="images",
            skipped=("sketch/dog/n02103406_4068-1.png",),  # Dassl leaves it out as damaged
        ),
        Folders("DomainBed", "PACS"),
    )
    sources = (Source(drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"), ("images", "splits"), "pacs.zip", within="pacs"),)


@DATASET_REGISTRY.register()
class OfficeHome(DomainRecord):
    """65 everyday objects in four domains (Venkateswara et al. 2017)."""

    title = folder = "office_home"
    site_of_domain = "art", "clipart", "product", "real_world"
    _as_released = "Art", "Clipart", "Product", "Real World"
    layouts = (
        Folders("Dassl", "office_home_dg", {"train": "{}/train", "val": "{}/val"}),
        Folders("DomainBed", "office_home", domains=_as_released),
        Folders("Dassl", "office_home"),
    )
    sources = (
        Source(
            drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC"),
            _as_released,
            "office_home.zip",
            within="OfficeHomeDataset_10072016",
        ),
    )


@DATASET_REGISTRY.register()
class VLCS(DomainRecord):
    """5 classes in photos from four older datasets (Fang et al. 2013). Truncated JPEGs are read as in DomainBed."""

    title, folder = "vlcs", "VLCS"
    site_of_domain = "caltech", "labelme", "pascal", "sun"
    other_domain_names = {"Caltech101": "caltech", "VOC2007": "pascal", "SUN09": "sun"}
    renamed = dict(zip("01234", ("bird", "car", "chair", "dog", "person"), strict=True))
    _in_domainbed = "Caltech101", "LabelMe", "VOC2007", "SUN09"
    layouts = (
        Folders(
            "Dassl",
            "VLCS",
            {"train": "{}/train", "val": "{}/crossval", "test": "{}/test"},
            ("CALTECH", "LABELME", "PASCAL", "SUN"),
        ),
        Folders("DomainBed", "VLCS", domains=_in_domainbed),
    )
    sources = (Source(drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8"), _in_domainbed, "VLCS.tar.gz", within="VLCS"),)

    def item(self, path: str, label: int, domain: int, classname: str) -> Datum:
        """A JPEG that is cut short is read as far as it goes, as DomainBed reads it."""
        picture = Picture.in_memory(read_within(path) + _JPEG_END, path) if _is_cut_jpeg(path) else None
        return Datum(path, label, domain, classname, checked=picture)


def _is_cut_jpeg(path: str) -> bool:
    with Path(path).open("rb") as file:
        if file.read(2) != _JPEG_START:
            return False
        file.seek(-2, os.SEEK_END)
        return file.read() != _JPEG_END


@DATASET_REGISTRY.register()
class TerraIncognita(DomainRecord):
    """10 classes seen by camera traps at four places (Beery et al. 2018), as DomainBed chose them."""

    title = folder = "terra_incognita"
    site_of_domain = "location_100", "location_38", "location_43", "location_46"
    other_domain_names = {name.replace("location_", "L"): name for name in site_of_domain}
    layouts = (Folders("DomainBed", folder),)
    downloadable = False
    sources = (
        Source(
            "domainbed/scripts/download.py in https://github.com/facebookresearch/DomainBed",
            tuple(f"{name}/CLASS/" for name in site_of_domain),
        ),
    )


_DOMAINNET_ARCHIVES = {
    "clipart": ("groundtruth/", "cd0d8f2d77a4e181449b78ed62bccf1e"),
    "infograph": ("", "720380b86f9e6ab4805bb38b6bd135f8"),
    "painting": ("groundtruth/", "1ae32cdb4f98fe7ab5eb0a351768abfd"),
    "quickdraw": ("", "bdc1b6f09f277da1a263389efe0c7a66"),
    "real": ("", "dcc47055e8935767784b7162e7c7cca6"),
    "sketch": ("", "658d8009644040ff7ce30bb2e820850f"),
}


@DATASET_REGISTRY.register()
class DomainNet(DomainRecord):
    """345 classes in six domains, in the cleaned release (Peng et al. 2019)."""

    title = folder = "domainnet"
    site_of_domain = tuple(_DOMAINNET_ARCHIVES)
    layouts = (
        TextLists("Dassl", "domainnet", {"train": "splits/{}_train.txt", "test": "splits/{}_test.txt"}),
        TextLists("FLIP", "domain_net", {"train": "{}_train.txt", "test": "{}_test.txt"}),
        Folders("DomainBed", "domain_net"),
    )
    sources = tuple(
        Source(f"{_VISDA}/{place}{name}.zip", (name,), f"{name}.zip", md5)
        for name, (place, md5) in _DOMAINNET_ARCHIVES.items()
    )
    lists = tuple(
        Source(f"{_VISDA}/domainnet/txt/{name}_{side}.txt", (f"{name}_{side}.txt",))
        for name in site_of_domain
        for side in ("train", "test")
    )

    @classmethod
    def download_to(cls, root: Path) -> str:
        if not cls.is_whole(root) or cls.home_in(root) == root / cls.folder:  # lists may be there without images
            download(cls.sources, root / cls.folder)
            download(cls.lists, root / cls.folder / "splits")
        return ""


@DATASET_REGISTRY.register()
class DomainNet10(DomainRecord):
    """The ten classes of DomainNet that FedBN chose, with its lists (Li et al. 2021)."""

    title, folder = "domainnet10", "DomainNet"
    site_of_domain = DomainNet.site_of_domain
    layouts = (PickledLists("FedBN", folder, _FEDBN_LISTS),)
    downloadable = False
    sources = (
        Source(f"{_FEDBN}/domainnet_dataset.zip", ("DOMAIN_train.pkl", "DOMAIN_test.pkl")),
        Source(f"{_VISDA}/DOMAIN.zip", ("DOMAIN/CLASS/",)),
    )


@DATASET_REGISTRY.register()
class OfficeCaltech10(DomainRecord):
    """The 10 classes that Office-31 and Caltech-256 share, in four domains (Gong et al. 2012)."""

    title, folder = "office_caltech10", "office_caltech_10"
    site_of_domain = "amazon", "caltech", "dslr", "webcam"
    layouts = PickledLists("FedBN", folder, _FEDBN_LISTS), Folders("DomainBed", folder)
    sources = (
        Source(
            f"{_FEDBN}/office_caltech_10_dataset.zip",
            (*(file.format(name) for name in site_of_domain for file in _FEDBN_LISTS.values()), *site_of_domain),
            "office_caltech_10_dataset.zip",
            within=folder,
        ),
    )
