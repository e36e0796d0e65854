# For any data: the schedule of its authors' few-shot script, with their code's default batch size and EPS.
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
