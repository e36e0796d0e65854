title: "COTE, Table 2: Caltech101, Flowers102 and Food101"
extends: cote_table1
datasets: [caltech101, oxford_flowers, food101]
