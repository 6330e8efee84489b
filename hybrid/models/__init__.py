"""Describes each family of models once, for every back end."""
