# It has the settings of its authors' script, but partitions by class where they do by superclass and then class.
title: "FedOTP's comparison under label shift: CIFAR over 100 clients"
trainer: FedOTP
datasets: [cifar10, cifar100]
seeds: [1, 2, 3]
set:
  FED.PARTITION: dirichlet
  FED.ALPHA: 0.3
  FED.NUM_CLIENTS: 100
  FED.FRACTION: 0.1
  FED.ROUNDS: 150
  FED.LOCAL_EPOCHS: 1
methods:
  ZeroshotCLIP: {}
  CoOp:
    set: {FED.MODE: local, FED.FRACTION: 1.0, FED.ROUNDS: 15, TRAINER.COOP.N_CTX: 4}  # a client's usual share of rounds
  PromptFL:
    set: {TRAINER.PROMPTFL.N_CTX: 4}
  FedProx: {run: PromptFL, after: PromptFL, set: {FED.PROX_MU: 0.5}}
  FedOTP:
    set: {TRAINER.FEDOTP.N_CTX: 4}
