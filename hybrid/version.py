"""The version of the package, which its metadata reads too."""

__version__ = "0.2.0"
