title: "COTE, Table 4: one branch for every image"
extends: cote_table1
# The paper's two columns equal its PromptFL+FT and TPT rows, so it seems to drop the routing too.
methods:
  High: {run: COTE, after: COTE, set: {TTA.COTE.BRANCH: high}}
  Low: {run: COTE, after: COTE, set: {TTA.COTE.BRANCH: low}}
  High, unrouted: {run: COTE, after: High, set: {TTA.COTE.ROUTING: False}}
  Low, unrouted: {run: COTE, after: Low, set: {TTA.COTE.ROUTING: False}}
