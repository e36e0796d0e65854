# The COTE paper's Tables 1 to 4. They are shown only beside a run with this backbone, these settings and whole datasets.
source: Zhu et al., COTE
backbone: ViT-B-16
adapters_follow: PromptFL+FT
settings: {PROTOCOL: BRFL, TEST.SPLIT: test, FED.ALPHA: 0.01, FED.MODE: "", FED.PROX_MU: 0}
test_images: {cifar100: 10000, imagenet32: 4300, caltech101: 2465, oxford_flowers: 2463, food101: 30300}
figures:
  - row: PromptFL
    cifar100: {ori: 62.49, corr: 31.58, ooc: 62.30, mix: 52.12, avg: 52.12}
    imagenet32: {ori: 37.08, a: 30.71, v2: 71.83, r: 57.85, ooc: 37.13, mix: 49.05, avg: 47.28}
    caltech101: {ori: 90.76, corr: 88.68, ooc: 92.76, mix: 90.71, avg: 90.73}
    oxford_flowers: {ori: 88.59, corr: 76.27, ooc: 88.23, mix: 84.37, avg: 84.36}
    food101: {ori: 74.47, corr: 61.42, ooc: 74.80, mix: 70.23, avg: 70.23}
  - row: PromptFL+FT
    cifar100: {ori: 95.68, corr: 77.36, ooc: 22.07, mix: 65.04, avg: 65.04}
    imagenet32: {ori: 89.42, a: 77.48, v2: 97.02, r: 88.62, ooc: 5.60, mix: 87.23, avg: 74.23}
    caltech101: {ori: 98.98, corr: 98.28, ooc: 83.85, mix: 93.70, avg: 93.70}
    oxford_flowers: {ori: 99.68, corr: 97.93, ooc: 54.87, mix: 84.19, avg: 84.17}
    food101: {ori: 97.88, corr: 94.65, ooc: 34.60, mix: 75.71, avg: 75.71}
  - row: FedOTP
    cifar100: {ori: 94.90, corr: 76.62, ooc: 9.89, mix: 60.21, avg: 60.41}
    imagenet32: {ori: 87.44, a: 66.75, v2: 95.30, r: 84.43, ooc: 2.78, mix: 82.72, avg: 69.90}
    caltech101: {ori: 98.97, corr: 98.38, ooc: 28.89, mix: 75.85, avg: 75.52}
    oxford_flowers: {ori: 99.24, corr: 97.49, ooc: 2.98, mix: 65.98, avg: 66.42}
    food101: {ori: 96.00, corr: 92.17, ooc: 7.78, mix: 65.17, avg: 65.28}
  - row: pFedMoAP
    cifar100: {ori: 94.22, corr: 72.74, ooc: 11.07, mix: 59.24, avg: 59.32}
    imagenet32: {ori: 87.41, a: 68.43, v2: 93.52, r: 82.14, ooc: 3.96, mix: 81.44, avg: 69.48}
    caltech101: {ori: 99.30, corr: 98.86, ooc: 76.02, mix: 91.66, avg: 91.46}
    oxford_flowers: {ori: 99.56, corr: 98.69, ooc: 13.40, mix: 70.23, avg: 70.47}
    food101: {ori: 99.61, corr: 98.46, ooc: 10.92, mix: 68.97, avg: 69.49}
  - row: PL
    cifar100: {ori: 95.68, corr: 77.08, ooc: 21.59, mix: 64.83, avg: 64.80}
    imagenet32: {ori: 89.35, a: 79.48, v2: 97.68, r: 90.39, ooc: 4.77, mix: 88.20, avg: 74.98}
    caltech101: {ori: 98.95, corr: 98.56, ooc: 86.26, mix: 94.19, avg: 94.49}
    oxford_flowers: {ori: 99.65, corr: 97.96, ooc: 56.62, mix: 84.25, avg: 84.62}
    food101: {ori: 98.00, corr: 95.25, ooc: 35.15, mix: 75.95, avg: 76.09}
  - row: TENT
    cifar100: {ori: 94.88, corr: 50.47, ooc: 9.39, mix: 53.23, avg: 51.99}
    imagenet32: {ori: 87.91, a: 81.59, v2: 97.73, r: 92.99, ooc: 2.48, mix: 87.32, avg: 75.00}
    caltech101: {ori: 99.05, corr: 98.37, ooc: 88.67, mix: 94.10, avg: 95.05}
    oxford_flowers: {ori: 99.59, corr: 98.09, ooc: 51.30, mix: 81.23, avg: 82.55}
    food101: {ori: 98.25, corr: 94.62, ooc: 29.40, mix: 72.33, avg: 73.65}
  - row: TPT
    cifar100: {ori: 96.15, corr: 77.25, ooc: 19.24, mix: 64.05, avg: 64.17}
    imagenet32: {ori: 90.06, a: 79.42, v2: 97.24, r: 89.37, ooc: 6.87, mix: 88.32, avg: 75.21}
    caltech101: {ori: 99.05, corr: 98.50, ooc: 81.23, mix: 92.98, avg: 92.94}
    oxford_flowers: {ori: 99.85, corr: 98.12, ooc: 46.55, mix: 81.74, avg: 81.56}
    food101: {ori: 97.88, corr: 95.10, ooc: 28.70, mix: 73.67, avg: 73.84}
  - row: COTE
    settings: {TTA.COTE.STATISTIC: moda, TTA.COTE.BRANCH: both, TTA.COTE.ROUTING: True,
               TTA.COTE.LAMBDA: 0.9, TTA.COTE.PHI: -1}
    cifar100: {ori: 96.16, corr: 79.13, ooc: 42.34, mix: 66.67, avg: 71.08}
    imagenet32: {ori: 93.10, a: 81.92, v2: 97.69, r: 89.27, ooc: 36.60, mix: 90.05, avg: 81.44}
    caltech101: {ori: 99.05, corr: 98.38, ooc: 88.99, mix: 94.14, avg: 95.14}
    oxford_flowers: {ori: 99.77, corr: 98.33, ooc: 62.27, mix: 85.60, avg: 86.49}
    food101: {ori: 97.97, corr: 94.62, ooc: 58.50, mix: 75.86, avg: 81.74}
  - row: COTE
    settings: {TTA.COTE.STATISTIC: gini, TTA.COTE.BRANCH: both, TTA.COTE.ROUTING: True,
               TTA.COTE.LAMBDA: 0.9, TTA.COTE.PHI: -1}
    cifar100: {ori: 92.89, corr: 66.19, ooc: 42.34, mix: 67.14, avg: 67.14}
  - row: COTE
    settings: {TTA.COTE.STATISTIC: entropy, TTA.COTE.BRANCH: both, TTA.COTE.ROUTING: True,
               TTA.COTE.LAMBDA: 0.9, TTA.COTE.PHI: -1}
    cifar100: {ori: 96.16, corr: 79.00, ooc: 42.34, mix: 66.04, avg: 70.89}
  - row: COTE
    settings: {TTA.COTE.STATISTIC: regularity, TTA.COTE.BRANCH: both, TTA.COTE.ROUTING: True,
               TTA.COTE.LAMBDA: 0.9, TTA.COTE.PHI: -1}
    cifar100: {ori: 93.00, corr: 66.15, ooc: 42.34, mix: 67.12, avg: 67.15}
  - row: COTE
    settings: {TTA.COTE.STATISTIC: moda, TTA.COTE.BRANCH: high,
               TTA.COTE.LAMBDA: 0.9, TTA.COTE.PHI: -1}
    cifar100: {ori: 95.68, corr: 77.36, ooc: 22.07, mix: 65.04, avg: 65.04}
    imagenet32: {ori: 89.42, a: 77.48, v2: 97.02, r: 88.62, ooc: 5.60, mix: 87.23, avg: 74.23}
  - row: COTE
    settings: {TTA.COTE.STATISTIC: moda, TTA.COTE.BRANCH: low,
               TTA.COTE.LAMBDA: 0.9, TTA.COTE.PHI: -1}
    cifar100: {ori: 96.15, corr: 77.25, ooc: 19.24, mix: 64.05, avg: 64.17}
    imagenet32: {ori: 90.06, a: 79.42, v2: 97.24, r: 89.37, ooc: 6.87, mix: 88.32, avg: 75.21}
