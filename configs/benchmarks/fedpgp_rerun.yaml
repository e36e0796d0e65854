# The published figures are from Table 1 of the FedMGP paper.
title: "FedPGP's comparison at ten rounds, as Bo et al. (FedMGP) ran it again"
extends: fedpgp_base2new
set:
  FED.ROUNDS: 10
methods: [PromptFL, FedOTP, PromptFolio, FedPGP]
