DATASET:
  NAME: "ImageNet86"
