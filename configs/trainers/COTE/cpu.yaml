# For a laptop: a smaller backbone, fewer and larger steps, and 8 views in place of 64.
# The rates of training and fine-tuning were chosen on validation; docs/results.md has the candidates.
MODEL:
  BACKBONE:
    NAME: "ViT-B/32"
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 64
OPTIM:
  LR: 0.002
FED:
  ROUNDS: 15
  FINETUNE_EPOCHS: 10
  FINETUNE_LR: 0.002
TRAINER:
  PROMPTFL:
    LR: 0.02
TTA:
  VIEWS: 8
  PL:
    LR: 0.002
  COTE:
    HIGH_LR: 0.002
    LOW_LR: 0.002
