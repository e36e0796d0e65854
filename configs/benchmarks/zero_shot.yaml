# A figure more than 0.5 from the published one is marked `!`, as is a dataset with other test images.
title: "A check of your weights and data: zero-shot CLIP beside its published accuracy"
datasets: [caltech101, oxford_flowers, fgvc_aircraft, ucf101, oxford_pets, food101, dtd, stanford_cars, sun397, eurosat,
           imagenet]
set:
  PROTOCOL: coop_base2new
  DATASET.NUM_SHOTS: 1  # nothing is trained, so this only spares reading the training images
within: 0.5
methods: [ZeroshotCLIP]
