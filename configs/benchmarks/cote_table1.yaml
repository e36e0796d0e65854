title: "COTE, Table 1: CIFAR-100 and ImageNet"
trainer: COTE
datasets: [cifar100, imagenet32]
seeds: [1, 2, 3]
set:
  PROTOCOL: BRFL
  FED.VALIDATE_EVERY: 5
# The paper gives no rate, so every method chooses among four.
methods:
  PromptFL:
    choose: {TRAINER.PROMPTFL.LR: [0.002, 0.01, 0.1, 1.0]}
  PromptFL+FT:
    after: PromptFL
    choose: {FED.FINETUNE_LR: [0.002, 0.01, 0.05, 0.2]}
  FedOTP:
    choose: {TRAINER.FEDOTP.LR: [0.001, 0.01, 0.1, 1.0]}
  pFedMoAP:
    choose: {TRAINER.PFEDMOAP.LR: [0.002, 0.01, 0.1, 1.0]}
  PL:
    after: PromptFL+FT
    choose: {TTA.PL.LR: [0.0002, 0.002, 0.02, 0.2]}
  TENT:
    after: PromptFL+FT
    choose: {TTA.TENT.LR: [0.00001, 0.0001, 0.001, 0.01]}
  TPT:
    after: PromptFL+FT
    choose: {TTA.TPT.LR: [0.00005, 0.0005, 0.005, 0.05]}
  COTE:
    after: PromptFL+FT
    choose:
      - {TTA.COTE.HIGH_LR: 0.0002, TTA.COTE.LOW_LR: 0.0002}
      - {TTA.COTE.HIGH_LR: 0.002, TTA.COTE.LOW_LR: 0.002}
      - {TTA.COTE.HIGH_LR: 0.02, TTA.COTE.LOW_LR: 0.02}
      - {TTA.COTE.HIGH_LR: 0.2, TTA.COTE.LOW_LR: 0.2}
