# It reads the 60,000 images of Latte's authors. For the usual 10,000, add `--datasets cifar10_c`.
title: "Latte's benchmark on CIFAR-10-C"
extends: latte_vlcs
datasets: [cifar10_c_full]
methods:
  ZeroshotCLIP: {}
  TDA: {}
  DMN: {}
  Latte:
    set: {TTA.LATTE: {LOCAL_SIZE: 12, EXTERNAL_SIZE: 9, ALPHA: 1.0, BETA: 60.0, GAMMA: 1.5}}
