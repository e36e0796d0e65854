# CoOp's base-to-new setting. On ImageNet it trains 50 epochs.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
INPUT:
  TRANSFORMS: ["random_resized_crop", "random_flip", "normalize"]
OPTIM:
  NAME: "sgd"
  LR: 0.002
  MAX_EPOCH: 200
  LR_SCHEDULER: "cosine"
  WARMUP_EPOCH: 1
  WARMUP_CONS_LR: 0.00001
TRAINER:
  COOP:
    N_CTX: 4
    CTX_INIT: "a photo of a"
