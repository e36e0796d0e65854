title: "COTE, Table 3: the statistic that routes"
extends: cote_table1
datasets: [cifar100]
methods:
  Gini: {run: COTE, after: COTE, set: {TTA.COTE.STATISTIC: gini}}
  Entropy: {run: COTE, after: COTE, set: {TTA.COTE.STATISTIC: entropy}}
  Regularity: {run: COTE, after: COTE, set: {TTA.COTE.STATISTIC: regularity}}
