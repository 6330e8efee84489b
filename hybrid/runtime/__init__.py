"""Runs sequences through the network on a back end."""
