# All the figures that the FedCSAP paper gives. They are means over the nine datasets.
source: Prasad et al., FedCSAP
backbone: ViT-B-16
settings: {PROTOCOL: base2new, TEST.SPLIT: test, DATASET.NUM_SHOTS: 8, FED.CLASSES_PER_CLIENT: 20, FED.MODE: ""}
trained_on: [caltech101, oxford_flowers, fgvc_aircraft, ucf101, oxford_pets, food101, dtd, stanford_cars, sun397]
test_images: {caltech101: 2465, oxford_flowers: 2463, fgvc_aircraft: 3333, ucf101: 3783, oxford_pets: 3669,
              food101: 30300, dtd: 1692, stanford_cars: 8041, sun397: 19850}
figures:
  - row: CoOp
    all: {local: 83.41, base: 72.05, new: 71.27}
  - row: FedCSAP
    settings: {TRAINER.FEDCSAP.VISUAL_TOKENS: True, TRAINER.FEDCSAP.BLOCKS: 4, TRAINER.FEDCSAP.STYLE: batch,
               TRAINER.FEDCSAP.STAGES: 2, TRAINER.FEDCSAP.LAMBDA: 0.1}
    all: {new: 75.61, hm: 76.06}
