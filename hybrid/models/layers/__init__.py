"""The layers that several families of models share."""
