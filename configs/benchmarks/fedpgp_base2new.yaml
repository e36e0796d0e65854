# It has the settings of its authors' script. The published figures are from Table 1 of FedPGP's paper, whose Base
# leaves out a client's own classes where ours does not.
title: "FedPGP's comparison: ten clients divide the base classes, and are tested on their own, on all, and on new ones"
trainer: FedPGP
preset: few_shot
datasets: [oxford_pets, oxford_flowers, dtd, caltech101, food101]
seeds: [1, 2, 3]
set:
  PROTOCOL: coop_base2new
methods:
  ZeroshotCLIP:
    set: {DATASET.TEMPLATE: "a photo of a {}."}
  CoOp:
    set: {FED.MODE: local}
  PromptFL: {}
  FedProx: {run: PromptFL, set: {FED.PROX_MU: 0.5}}
  FedMaPLe: {}
  FedCoCoOp: {}
  FedOTP: {}
  PromptFolio:
    set: {TRAINER.PROMPTFOLIO.N_CTX: 16}
  FedPGP: {}
