title: "The training-free adapters on CIFAR-100, after the COTE paper's training"
extends: cote_table1
datasets: [cifar100]
# None has a rate to choose.
methods:
  TDA: {after: PromptFL+FT}
  ZERO: {after: PromptFL+FT}
  StatA: {after: PromptFL+FT}
  LocalPrior: {after: PromptFL+FT}
  MeanOfPrompts: {after: PromptFL+FT}
  PriorEM: {after: PromptFL+FT}
  BTFL: {after: PromptFL+FT}
  Blend: {after: PromptFL+FT}
  Blend, plain: {run: Blend, after: PromptFL+FT, set: {TTA.BLEND.CAUTION: False, TTA.BLEND.PRIOR_POWER: 1}}
  Blend, online: {run: Blend, after: PromptFL+FT, set: {TTA.BLEND.ONLINE: True}}
  Blend, global prompt only: {run: Blend, after: PromptFL+FT, set: {TTA.BLEND.USUAL_PROMPT: global}}
