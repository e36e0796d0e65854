# It has the settings of its authors' script. The published figures are from Table 1 of the pFedMoAP paper, which does
# not state its shots, and were not checked against FedOTP's own paper.
title: "FedOTP's few-shot comparison: ten clients with classes of their own, on RN50"
trainer: FedOTP
preset: few_shot
datasets: [food101, dtd, caltech101, oxford_flowers, oxford_pets]
seeds: [1, 2, 3]
methods:
  ZeroshotCLIP:
    set: {DATASET.TEMPLATE: "a photo of a {}."}
  CoOp:
    set: {FED.MODE: local, FED.ROUNDS: 5}  # 25 epochs on each client alone
  PromptFL: {}
  FedProx: {run: PromptFL, set: {FED.PROX_MU: 0.5}}
  FedOTP: {}
  pFedMoAP:
    set: {OPTIM.LR: 0.002, OPTIM.LR_SCHEDULER: cosine}
