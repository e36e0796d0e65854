# The nine datasets of the federated base-to-new benchmark, in the order that numbers its 30 clients.
DATASET:
  NAME: "Caltech101,OxfordFlowers,FGVCAircraft,UCF101,OxfordPets,Food101,DescribableTextures,StanfordCars,SUN397"
