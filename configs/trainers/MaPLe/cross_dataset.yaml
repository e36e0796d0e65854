# MaPLe's cross-dataset setting.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4
INPUT:
  TRANSFORMS: ["random_resized_crop", "random_flip", "normalize"]
OPTIM:
  NAME: "sgd"
  LR: 0.0026
  MAX_EPOCH: 2
  LR_SCHEDULER: "cosine"
  WARMUP_EPOCH: 1
  WARMUP_CONS_LR: 0.00001
TRAINER:
  MAPLE:
    N_CTX: 2
    PROMPT_DEPTH: 3
