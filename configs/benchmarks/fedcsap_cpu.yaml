title: "FedCSAP and its nearest baselines, cut to a few rounds for a CPU"
trainer: FedCSAP
preset: cpu
datasets: ["caltech101,oxford_flowers,eurosat"]
seeds: [1]
set:
  PROTOCOL: base2new
  DATALOADER.TRAIN_X.BATCH_SIZE: 16  # FedCSAP's cost goes by the image, so small batches give more steps for it
  FED.ROUNDS: 4
methods:
  ZeroshotCLIP: {}
  FedCoOp:
    choose: {TRAINER.FEDCOOP.LR: [0.0003, 0.003, 0.03]}
  FedTPG:
    choose: {TRAINER.FEDTPG.LR: [0.0003, 0.003, 0.03]}
  FedCSAP:
    choose: {TRAINER.FEDCSAP.LR: [0.0003, 0.003, 0.03]}
