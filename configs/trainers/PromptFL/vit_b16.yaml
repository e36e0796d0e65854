# The COTE paper's setting. It gives no round count, so that is the method family's usual one.
# The rates of training and fine-tuning were chosen on validation; docs/results.md has the candidates.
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
  FINETUNE_LR: 0.002
TRAINER:
  PROMPTFL:
    N_CTX: 16
    LR: 0.02
TTA:
  PL:
    LR: 0.002
  COTE:
    HIGH_LR: 0.002
    LOW_LR: 0.002
