# CoOp's few-shot setting at 8 or 16 shots. It trains 100 epochs at 2 or 4, and 50 at 1 or on ImageNet.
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
    N_CTX: 16
