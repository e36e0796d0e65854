# mini-clip's text tower reacts only weakly to the context, so it needs higher rates than CLIP.
# Chosen on the validation split; docs/results.md has the candidates.
OPTIM:
  LR: 0.1
FED:
  FINETUNE_LR: 0.05
TTA:
  COTE:
    HIGH_LR: 0.01
    LOW_LR: 0.0001
