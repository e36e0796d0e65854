title: "COTE, Figure 3: the coefficients lambda and phi"
extends: cote_table1
methods:
  lambda: {run: COTE, after: COTE, sweep: {TTA.COTE.LAMBDA: [0.7, 0.75, 0.8, 0.85, 0.9]}}
  phi: {run: COTE, after: COTE, sweep: {TTA.COTE.PHI: [0, 0.25, 0.5, 0.75, 1, -1]}}  # -1 is the adaptive one
