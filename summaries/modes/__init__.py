"""Turns cluster labels into modes with stable ids, and assigns readings to them."""
