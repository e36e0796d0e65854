# Its authors' script, at 16 shots. For other shots, set the batch size to the same number.
# The script asks for a rate of 0.001, which their YAML file overrules with 0.002.
MODEL:
  BACKBONE:
    NAME: "RN50"
DATASET:
  NUM_SHOTS: 16
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 16
OPTIM:
  LR: 0.002
  LR_SCHEDULER: "cosine"
FED:
  PARTITION: "pathological"
  NUM_CLIENTS: 10
  ROUNDS: 10
  LOCAL_EPOCHS: 5
