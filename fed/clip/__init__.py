"""The frozen backbone: its weights, the one text encoder, and cached image features."""
