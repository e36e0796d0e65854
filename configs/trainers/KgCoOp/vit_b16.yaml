# KgCoOp's base-to-new setting.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 128
INPUT:
  TRANSFORMS: ["random_resized_crop", "random_flip", "normalize"]
OPTIM:
  NAME: "sgd"
  LR: 0.002
  MAX_EPOCH: 100
  LR_SCHEDULER: "cosine"
  WARMUP_EPOCH: 1
  WARMUP_CONS_LR: 0.00001
TRAINER:
  KGCOOP:
    N_CTX: 4
    CTX_INIT: "a photo of a"
    W: 8.0
