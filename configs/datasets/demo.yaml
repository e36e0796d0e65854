DATASET:
  NAME: "Demo"
