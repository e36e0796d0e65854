# For a laptop: a smaller backbone, fewer and larger steps, and 8 views in place of 64.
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
TTA:
  VIEWS: 8
