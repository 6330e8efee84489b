"""Describes each family of models once, for every back end.

registry.py   finds a file's family: llama.py, qwen35.py, ...
network.py    the forward pass that the families share, and what each of them fills in
layers/       the mixers and feed-forward layers, each with its keys, tensors, state and equation
builder.py    what a layer's constructor calls to declare those, and to load them
weights.py    checks a file's tensors against the declarations
"""
