"""Lists the families of models, and finds the one that a file belongs to."""

from collections.abc import Mapping
from functools import lru_cache

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Tensor
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.models.builder import Builder, Manifest
from hybrid.models.config import Config
from hybrid.models.llama import Llama
from hybrid.models.network import Model
from hybrid.models.qwen4 import Qwen4
from hybrid.models.qwen35 import Qwen35

FAMILIES: tuple[type[Model], ...] = (Qwen35, Qwen4, Llama)

FAMILY_OF = {name: family for family in FAMILIES for name in family.architectures.values()}
HYBRIDS = tuple(name for name, family in FAMILY_OF.items() if family.hybrid)
MULTIMODAL = tuple(name for family in FAMILIES for name in family.multimodal)


def read_config(file: ModelFile) -> Config:
    """Reads and checks the configuration.

    Here `mtp` says only that the file declares an MTP head or has part of one. `weights.gather` finds out
    whether it is whole.
    """
    keys = Keys(file.metadata, read_architecture(file))
    if is_head_file(file):
        raise ModelError("this is an MTP draft head, not a model; give it to --draft, beside its model")
    config = FAMILY_OF[keys.architecture].read_config(keys, file)
    keys.refuse_the_rest()
    return config


def build_model(build: Builder, mtp: bool) -> Model:
    return FAMILY_OF[build.config.architecture](build, mtp)


def survey(c: Config, mtp: bool, tensors: Mapping[str, Tensor]) -> Manifest:
    """Lists what a model needs, without loading it. `tensors` says which of the optional ones it has."""
    build_model(build := Builder(c, tensors), mtp)
    return build.manifest


@lru_cache(64)
def manifest(c: Config, mtp: bool) -> Manifest:
    """Lists what any model of this configuration needs."""
    return survey(c, mtp, {})


def is_head_file(file: ModelFile) -> bool:
    """Says whether the file holds an MTP block and none of the model's layers, as `mtp-*.gguf` files do."""
    blocks = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    return bool(blocks) and all(f"blk.{block}.nextn.eh_proj.weight" in file.tensors for block in blocks)


def read_architecture(file: ModelFile) -> str:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise ModelError("the key general.architecture is missing, or is not a string")
    if name == "clip":
        raise ModelError(
            "this is a vision projector (mmproj, architecture 'clip'); give the model's own file"
        )
    if name not in FAMILY_OF:
        raise ModelError(f"the architecture {name!r:.40} is not one of {', '.join(FAMILY_OF)}")
    if str(file.metadata.get("general.type")) == "adapter":
        raise ModelError("this is a LoRA adapter (general.type), which is not implemented; merge it first")
    return name
