title: "FedCSAP's comparison: federated base-to-new on nine datasets"
trainer: FedCSAP
datasets: [all]
seeds: [1, 2, 3]
set:
  PROTOCOL: base2new
  FED.VALIDATE_EVERY: 25
methods: [ZeroshotCLIP, CoOp, FedCoOp, FedKgCoOp, FedCoCoOp, FedMaPLe, FedTPG, FedCSAP]
