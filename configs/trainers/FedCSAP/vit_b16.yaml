# FedTPG's setting, which FedCSAP and all the federated baselines beside it follow.
# The backbone is left to its default, OpenAI's ViT-B/16.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 200
    DROP_LAST: False
OPTIM:
  NAME: "sgd"
  LR: 0.003
  WEIGHT_DECAY: 0.00001
  LR_SCHEDULER: "cosine"
  MAX_EPOCH: 500
FED:
  ROUNDS: 500
  LOCAL_EPOCHS: 1
  WEIGHTS: "equal"
TRAINER:
  COOP:
    N_CTX: 4
