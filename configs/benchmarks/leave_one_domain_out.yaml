# Only zero-shot has published figures, and none on DomainNet.
title: "Domain generalisation: each domain is held out in turn, and the others are the clients"
datasets: [pacs, office_home, vlcs, terra_incognita, domainnet]
seeds: [1, 2, 3]
set:
  PROTOCOL: leave_one_domain_out
  DATASET.TEMPLATE: "a photo of a {}"  # the published figures' prompt, which has no final stop
  # One schedule for all, in place of each preset's.
  FED.ROUNDS: 25
  FED.LOCAL_EPOCHS: 1
  DATALOADER.TRAIN_X.BATCH_SIZE: 32
  OPTIM.LR_SCHEDULER: cosine
methods:
  ZeroshotCLIP: {}
  PromptFL: &rates
    choose: {OPTIM.LR: [0.0002, 0.002, 0.02]}
  FedOTP: *rates
  FedPGP: *rates
  PromptFolio: *rates
  Tally: {}
