# The schedule of FedOTP's few-shot script, which adds DATASET.NUM_SHOTS and FED.PARTITION pathological.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
OPTIM:
  LR: 0.001
  LR_SCHEDULER: "constant"
FED:
  NUM_CLIENTS: 10
  ROUNDS: 10
  LOCAL_EPOCHS: 5
