# For any data: its authors' schedule, with their code's default batch size.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
OPTIM:
  LR: 0.002
  LR_SCHEDULER: "cosine"
FED:
  NUM_CLIENTS: 10
  ROUNDS: 10
  LOCAL_EPOCHS: 5
