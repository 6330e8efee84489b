"""The former import path of `hybrid.models.weights`."""

from hybrid.kernels.tensor import Type
from hybrid.kernels.weight_types import NOT_WEIGHTS
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.tensors import Shapes
from hybrid.models import weights
from hybrid.models.config import Config
from hybrid.models.registry import manifest
from hybrid.models.weights import Weights, file_name, load_weights, read_weights, with_head_file

__all__ = ["Weights", "file_name", "load_weights", "read_weights", "with_head_file"]


def gather(file: ModelFile, c: Config) -> Weights:
    return weights.gather(file)


def is_readable(kind: Type) -> bool:
    return kind not in NOT_WEIGHTS


def block_shapes(c: Config, recurrent: bool) -> Shapes:
    return manifest(c, False).blocks[c.recurrent.index(recurrent)].tensors
