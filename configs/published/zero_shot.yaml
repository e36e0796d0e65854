# Zero-shot CLIP with CoOp's templates, on the base-to-new benchmark of CoCoOp (Zhou et al. 2022). The figures are those
# of later papers' reprints of that table, such as RMAdapter's.
source: OpenAI's ViT-B/16 on CoCoOp's benchmark
backbone: ViT-B-16
settings: {PROTOCOL: coop_base2new, TEST.SPLIT: test, DATASET.TEMPLATE: ""}
test_images: {caltech101: 2465, oxford_flowers: 2463, fgvc_aircraft: 3333, ucf101: 3783, oxford_pets: 3669,
              food101: 30300, dtd: 1692, stanford_cars: 8041, sun397: 19850, eurosat: 8100, imagenet: 50000}
figures:
  - row: ZeroshotCLIP
    caltech101: {base: 96.84, new: 94.00}
    oxford_flowers: {base: 72.08, new: 77.80}
    fgvc_aircraft: {base: 27.19, new: 36.29}
    ucf101: {base: 70.53, new: 77.50}
    oxford_pets: {base: 91.17, new: 97.26}
    food101: {base: 90.10, new: 91.22}
    dtd: {base: 53.24, new: 59.90}
    stanford_cars: {base: 63.37, new: 74.89}
    sun397: {base: 69.36, new: 75.35}
    eurosat: {base: 56.48, new: 64.05}
    imagenet: {base: 72.43, new: 68.14}
