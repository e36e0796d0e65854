title: "FedCSAP without each of its parts"
extends: fedcsap
methods:
  Last block only: {run: FedCSAP, after: FedCSAP, set: {TRAINER.FEDCSAP.BLOCKS: 1}}
  No style: {run: FedCSAP, after: FedCSAP, set: {TRAINER.FEDCSAP.STYLE: none}}
  No injection block: {run: FedCSAP, after: FedCSAP, set: {TRAINER.FEDCSAP.STAGES: 0}}
  No CRP: {run: FedCSAP, after: FedCSAP, set: {TRAINER.FEDCSAP.LAMBDA: 0}}
