"""Makes the demo's images and backbone. It imports scikit-learn, so it is loaded only when needed."""
