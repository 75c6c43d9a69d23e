"""The micro-cluster table and the numerical routines that every other subpackage uses."""
