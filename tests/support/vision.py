"""A tiny transformers model that sees, and a way to run images through a runner's steps."""

import io

import numpy as np
from PIL import Image

from hybrid.convert import convert, convert_mmproj
from hybrid.kernels.ops import EMBEDDED, text_positions
from hybrid.runtime.rows import ImageRows
from tests.support.models import COMMON, KINDS, Built, log_softmax, write_tokenizer

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
START, PAD, END = 267, 268, 269  # their ids, after those of `write_tokenizer`
VISION = {
    "depth": 2,
    "hidden_size": 96,
    "num_heads": 4,
    "intermediate_size": 70,
    "num_position_embeddings": 49,
}


def build_seeing(folder, kind="dense"):
    """Writes `source/`, `model.gguf` and `mmproj-model.gguf`. The weights are exact in float16."""
    import torch
    import transformers
    from tokenizers import Tokenizer

    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [4, 3, 1], "mrope_interleaved": True}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    name, sizes = KINDS[kind]
    model_class = getattr(transformers, name.replace("CausalLM", "ConditionalGeneration"))
    config = model_class.config_class(
        text_config=COMMON | sizes | (layers if kind == "dense" else {}) | {"rope_parameters": rope},
        vision_config=VISION | {"out_hidden_size": COMMON["hidden_size"]},
        vision_start_token_id=START,
        image_token_id=PAD,
        vision_end_token_id=END,
        tie_word_embeddings=True,
    )
    model, generator = model_class(config).eval(), torch.Generator()
    generator.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            values = torch.randn(parameter.shape, generator=generator)
            is_matrix = parameter.ndim > 1
            values = values * parameter[0].numel() ** -0.5 if is_matrix else 0.2 * values + parameter.round()
            parameter.copy_(values.half())
    source = folder / "source"
    transformers.logging.disable_progress_bar()
    model.save_pretrained(source)
    write_tokenizer(source)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    assert [tokenizer.token_to_id(marker) for marker in MARKERS] == [START, PAD, END]
    tokenizer.save(str(source / "tokenizer.json"))
    convert(source, folder / "model.gguf")
    assert convert_mmproj(source, folder / "mmproj-model.gguf")
    return Built(model, source, folder / "model.gguf")


def their_inputs(images):
    """transformers' `pixel_values` and `image_grid_thw`, cut here since its processor needs torchvision."""
    import torch

    patches = [
        np.stack([pixels[y + dy : y + dy + 16, x + dx : x + dx + 16].transpose(2, 0, 1)] * 2, 1).ravel()
        for pixels in (image.pixels() / 127.5 - 1 for image in images)
        for y in range(0, pixels.shape[0], 32)
        for x in range(0, pixels.shape[1], 32)
        for dy, dx in ((0, 0), (0, 16), (16, 0), (16, 16))
    ]
    grids = [[1, 2 * image.rows, 2 * image.columns] for image in images]
    return {"pixel_values": torch.tensor(np.float32(patches)), "image_grid_thw": torch.tensor(grids)}


def noise(width, height, seed=0):
    """An image of coloured blobs."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    with io.BytesIO() as file:
        image.save(file, kind, **options)
        return file.getvalue()


def finish(work):
    """Runs a generator to its end, and returns its result."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value


def lay_out(tokens, pad, images):
    """Each token's rotary position, where each image fills the next run of pads."""
    parts, at, position = [], 0, 0
    for image in images:
        text = list(tokens).index(pad, at) - at
        parts += [text_positions(position, text), image.positions(position + text)]
        at, position = at + text + image.tokens, position + text + image.extent
    return np.concatenate([*parts, text_positions(position, len(tokens) - at)])


def prefill(runner, vision, tokens, pad, images, chunk):
    """Prefills from an empty state in chunks, and returns the log-probabilities after the last token."""
    tokens, positions = np.array(tokens, np.int32), lay_out(tokens, pad, images)
    rows = np.zeros((len(tokens), vision.config.output), np.float32)
    rows[tokens == pad] = np.concatenate([finish(vision.encode(image)) for image in images])
    ids, given = np.where(tokens == pad, EMBEDDED, tokens), rows[tokens == pad]
    prompt = ImageRows(tokens.tolist(), ids, positions, given)
    runner.reset()
    return log_softmax([runner.extend(prompt[at : at + chunk]) for at in range(0, len(tokens), chunk)][-1])
