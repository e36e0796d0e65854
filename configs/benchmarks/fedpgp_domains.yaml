# All methods have one schedule.
title: "Each domain held out in turn, on the two datasets of FedPGP's paper"
extends: leave_one_domain_out
datasets: [office_caltech10, domainnet10]
