# The published figures of the Latte grids are over all images, so `report --summary` needs `--columns all`.
title: "Latte's benchmark on VLCS"
trainer: ZeroshotCLIP
datasets: [vlcs]
seeds: [1, 2, 3]
set:
  PROTOCOL: latte
  DATASET.TEMPLATE: openai7
# Latte has the settings of its authors' repository. That gives none for the other adapters, which keep their defaults.
methods:
  ZeroshotCLIP: {}
  TDA: {}
  DMN: {}
  Latte:
    set: {TTA.LATTE: {LOCAL_SIZE: 15, EXTERNAL_SIZE: 12, ALPHA: 0.3, BETA: 6.0, GAMMA: 6.0}}
