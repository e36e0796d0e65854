# Its authors' few-shot script, at 16 shots. For other shots, set the batch size to the same number.
MODEL:
  BACKBONE:
    NAME: "RN50"
DATASET:
  NUM_SHOTS: 16
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 16
OPTIM:
  LR: 0.001
  LR_SCHEDULER: "constant"
FED:
  PARTITION: "pathological"
  NUM_CLIENTS: 10
  ROUNDS: 10
  LOCAL_EPOCHS: 5
TRAINER:
  FEDOTP:
    EPS: 0.01
