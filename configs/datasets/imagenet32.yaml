DATASET:
  NAME: "ImageNet32"
