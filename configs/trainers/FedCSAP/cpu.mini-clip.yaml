# mini-clip's text tower reacts only weakly to the context, so it needs higher rates than CLIP.
# Each baseline's was chosen on the validation split of three samples. FedCSAP's is not tuned.
TRAINER:
  COOP:
    LR: 0.05
  FEDCOOP:
    LR: 1.0
  FEDKGCOOP:
    LR: 1.0
  FEDCOCOOP:
    LR: 1.0
  FEDMAPLE:
    LR: 0.05
  FEDTPG:
    LR: 1.0
  FEDCSAP:
    LR: -1.0
