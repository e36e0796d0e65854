# CoCoOp's base-to-new and cross-dataset setting.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 1
INPUT:
  TRANSFORMS: ["random_resized_crop", "random_flip", "normalize"]
OPTIM:
  NAME: "sgd"
  LR: 0.002
  MAX_EPOCH: 10
  LR_SCHEDULER: "cosine"
  WARMUP_EPOCH: 1
  WARMUP_CONS_LR: 0.00001
TRAINER:
  COCOOP:
    N_CTX: 4
    CTX_INIT: "a photo of a"
