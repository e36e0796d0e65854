# mini-clip's text tower reacts only weakly to the context, so it needs higher rates than CLIP.
# They were chosen on the validation split of a CIFAR-100 sample.
OPTIM:
  LR: 0.1
FED:
  FINETUNE_LR: 0.05
TRAINER:
  PROMPTFL:
    LR: -1
TTA:
  PL:
    LR: -1
  COTE:
    HIGH_LR: 0.01
    LOW_LR: 0.0001
