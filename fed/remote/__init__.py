"""Training across machines: the round loop on a server, and a client at each site, with Flower between them."""
