# It reads the 60,000 images of Latte's authors. For the usual 10,000, add `--datasets cifar100_c`.
title: "Latte's benchmark on CIFAR-100-C"
extends: latte_vlcs
datasets: [cifar100_c_full]
set: {FED.CLIENTS_PER_DOMAIN: 3}
methods:
  ZeroshotCLIP: {}
  TDA: {}
  DMN: {}
  Latte:
    set: {TTA.LATTE: {LOCAL_SIZE: 8, EXTERNAL_SIZE: 5, ALPHA: 0.7, BETA: 60.0, GAMMA: 1.5}}
