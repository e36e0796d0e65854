# The COTE paper's setting. It gives no rate or round count, so those are the method family's usual ones.
# The backbone is left to its default, OpenAI's ViT-B/16.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
OPTIM:
  NAME: "sgd"
  LR: 0.002
  LR_SCHEDULER: "cosine"
FED:
  NUM_CLIENTS: 20
  ALPHA: 0.01
  ROUNDS: 100
  LOCAL_EPOCHS: 1
TRAINER:
  PROMPTFL:
    N_CTX: 16
