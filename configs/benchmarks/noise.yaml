title: "What clipping and noise cost PromptFL"
trainer: COTE
datasets: [cifar100]
seeds: [1, 2, 3]
set: {PROTOCOL: official}
methods:
  ZeroshotCLIP: {}
  PromptFL: {}
  Noise 0.3: {run: PromptFL, set: {FED.DP_NOISE: 0.3, FED.DP_CLIP: 0.1}, choose: &clips {FED.DP_CLIP: [0.01, 0.03, 0.1, 0.3]}}
  Noise 1: {run: PromptFL, set: {FED.DP_NOISE: 1.0, FED.DP_CLIP: 0.1}, choose: *clips}
  Noise 3: {run: PromptFL, set: {FED.DP_NOISE: 3.0, FED.DP_CLIP: 0.1}, choose: *clips}
  Noise 10: {run: PromptFL, set: {FED.DP_NOISE: 10.0, FED.DP_CLIP: 0.1}, choose: *clips}
