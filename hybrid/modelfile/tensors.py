"""Takes the tensors that a model needs out of those in its file, and checks each one's type and shape."""

from dataclasses import replace

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor
from hybrid.kernels.weight_types import NOT_WEIGHTS
from hybrid.modelfile.header import printable

Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


class MissingTensorError(ModelError):
    pass


def file_name(name: str) -> str:
    return name if name.endswith(("ssm_a", ".bias", ".weight.1")) else f"{name}.weight"


def take(found: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in found:
        raise MissingTensorError(f"the tensor {file_name(name)} is missing")
    tensor = found.pop(name)
    if tensor.type in NOT_WEIGHTS:
        raise ModelError(
            f"the tensor {tensor.name} has the weight type {tensor.type.name}, which is not implemented"
        )
    # Writers add and drop dimensions of 1.
    if tensor.shape[-1] != shape[-1] or [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
        raise ModelError(
            f"the tensor {tensor.name} has the shape {list(tensor.shape)}, "
            f"but the metadata implies {list(shape)}"
        )
    return replace(tensor, data=tensor.data.reshape(*shape[:-1], -1))


def attach_scales(found: Tensors) -> None:
    """Moves each `NAME.scale` into the tensor that it multiplies: one value for all, or for each expert.

    `NAME.input_scale` is dropped. It only serves kernels that quantise their activations to four bits.
    """
    for name in list(found):
        owner, _, kind = name.rpartition(".")
        if kind in ("scale", "input_scale") and owner in found:
            count = found[owner].shape[0] if len(found[owner].shape) == 3 else 1
            scale = take(found, name, (1 if found[name].shape == (1,) else count,))
            if kind == "scale":
                found[owner] = replace(found[owner], scale=np.resize(scale.floats(), count))


def refuse_the_rest(found: Tensors) -> None:
    if names := sorted(printable(tensor.name) for tensor in found.values()):
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise ModelError(
            f"the tensor {names[0]}{more} is not implemented, and ignoring it could change the output"
        )
