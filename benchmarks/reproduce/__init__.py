"""Reproduces the experiments of the four publications, with river's CluStream as the baseline."""
