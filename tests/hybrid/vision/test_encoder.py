"""The vision encoder, and the language model behind it, against transformers and the oracle."""

import json
import tracemalloc
from contextlib import closing, contextmanager

import numpy as np
import pytest

from hybrid import hub
from hybrid.errors import InferenceError
from hybrid.images import open_image
from hybrid.kernels.cpu import CpuBackend, abi
from hybrid.kernels.reference import NumpyBackend
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.vision import VisionModel, working_bytes
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.support.models import log_softmax, open_runner, rewrite, tensor
from tests.support.vision import END, PAD, START, finish, lay_out, noise, prefill, their_inputs


@contextmanager
def opened(model, backend):
    """A runner and a vision encoder on one back end."""
    weights, vision = hub.load(str(model), Settings())
    if backend == "gpu":
        from tests.support.gpu import gpu_backend

        with gpu_backend() as gpu:
            yield Runner(weights, gpu), VisionModel(vision, gpu)
    else:
        with closing(open_runner(weights.file.paths[0], backend)) as runner:
            yield runner, VisionModel(vision, runner.backend)


def vision_of(seeing):
    return read_mmproj(read_gguf(seeing.path.with_name("mmproj-model.gguf")))


@pytest.mark.parametrize(("backend", "tolerance"), [("numpy", 1e-4), ("cpu", 0.004), ("gpu", 0.01)])
def test_an_image_of_several_pieces_gives_transformers_embeddings(seeing, backend, tolerance):
    import torch

    image = open_image(noise(17 * 32, 13 * 32))
    with torch.no_grad():
        expected = seeing.model.model.visual(*their_inputs([image]).values()).pooler_output.numpy()
    with opened(seeing.path, backend) as (_, vision):
        np.testing.assert_allclose(finish(vision.encode(image)), expected, 0, tolerance)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_two_images_give_transformers_logprobs_however_they_are_chunked(seeing, backend):
    import torch

    images = [open_image(noise(96, 160), 15), open_image(noise(224, 64, seed=1), 14)]
    first, second = ([START, *[PAD] * image.tokens, END] for image in images)
    prompt, reply = [5, 6, *first, 7, *second, 8, 9], [10, 11, 12]
    ids = torch.tensor([prompt + reply])
    with torch.no_grad():
        logits = seeing.model(ids, mm_token_type_ids=(ids == PAD).int(), **their_inputs(images)).logits
    with opened(seeing.path, backend) as (runner, vision):
        for chunk in (256, 7):
            found = [prefill(runner, vision, prompt, PAD, images, chunk)]
            found += (log_softmax(runner.extend([token])) for token in reply)
            np.testing.assert_allclose(found, logits[0, len(prompt) - 1 :].log_softmax(-1), 0, 0.01)


def check_oracle(folder, model, backend, chunks, tolerance, names=None):
    arrays, cases = np.load(folder / "vision.npz"), json.loads((folder / "vision.json").read_bytes())["cases"]
    with opened(folder / model, backend) as (runner, vision):
        for index, name in enumerate(names or cases):
            images = [open_image(folder / f"vision-{each}.png") for each in cases[name]["pictures"]]
            tokens, greedy = arrays[f"{name}.tokens"].tolist(), arrays[f"{name}.greedy"].tolist()
            np.testing.assert_array_equal(
                lay_out(tokens + greedy, 1016, images).T, arrays[f"{name}.positions"]
            )
            found = [prefill(runner, vision, tokens, 1016, images, chunks[index % len(chunks)])]
            found += list(log_softmax(runner.verify(greedy[:-1])))
            np.testing.assert_allclose(found, arrays[f"{name}.logprobs"], 0, tolerance, err_msg=name)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(("model", "chunks"), [("vision.gguf", [256]), ("vision-hf", [13, 64, 37])])
def test_every_case_of_the_oracle_agrees(oracle, model, chunks, backend):
    check_oracle(oracle / "vision", model, backend, chunks, 0.03)


@pytest.mark.parametrize("isa", abi.ISAS)
def test_cpu_embeddings_do_not_depend_on_threads_or_on_earlier_images(seeing, isa):
    library, image = abi.load_library(), open_image(noise(13 * 32, 9 * 32))
    if isa not in abi.runnable_isas(library):
        pytest.skip(f"this CPU cannot run {isa}")
    with closing(CpuBackend(library, isa, 1)) as one, closing(CpuBackend(library, isa, 3)) as three:
        used = VisionModel(vision_of(seeing), three)
        finish(used.encode(open_image(noise(300, 500, seed=3))))
        cancelled = used.encode(image)
        next(cancelled), next(cancelled), cancelled.close()
        found = finish(used.encode(image))
        np.testing.assert_array_equal(found, finish(VisionModel(vision_of(seeing), one).encode(image)))
    np.testing.assert_allclose(
        found, finish(VisionModel(vision_of(seeing), NumpyBackend()).encode(image)), 0, 0.004
    )


def test_progress_rises_in_small_steps_to_one(seeing):
    shares = list(VisionModel(vision_of(seeing), NumpyBackend()).encode(open_image(noise(512, 416))))
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1) and np.diff(shares).max() < 0.5


def test_memory_grows_no_faster_than_the_patches(seeing):
    vision, peaks = VisionModel(vision_of(seeing), NumpyBackend()), []
    for rows in (12, 24):
        image = open_image(noise(512, 32 * rows))
        tracemalloc.start()
        finish(vision.encode(image))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2.1 * peaks[0]
    assert working_bytes(vision.config, 2000) < 2 * working_bytes(vision.config, 1000)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("name", ["v.blk.0.attn_qkv.weight", "v.blk.1.attn_qkv.bias"])
def test_a_weight_that_is_not_a_number_is_reported(seeing, tmp_path, backend, name):
    def damage(_, tensors):
        values = tensors[name].floats().copy()
        values.flat[0] = np.nan
        tensors[name] = tensor(values)

    path = rewrite(seeing.path.with_name("mmproj-model.gguf"), tmp_path / "bad.gguf", damage)
    with closing(open_runner(seeing.path, backend)) as runner, pytest.raises(InferenceError, match="bad"):
        finish(VisionModel(read_mmproj(read_gguf(path)), runner.backend).encode(open_image(noise(64, 64), 4)))


@pytest.mark.parametrize("thinking", [True, False])
def test_the_demo_names_plain_colours(thinking):
    from PIL import Image

    from hybrid.text.frontend import FrontEnd

    tokenizer = FrontEnd(read_gguf(hub.DEMO), Settings()).tokenizer
    (pad,), opening = tokenizer.encode("<|image_pad|>"), "<think>\n" + "\n</think>\n\n" * (not thinking)
    sizes = [(1, 1), (640, 480), (100, 300), (300, 200), (256, 256), (400, 400), (64, 32), (1024, 1024)]
    colours = ["red", "green", "blue", "yellow", "orange", "purple", "black", "white"]
    with opened("demo", "cpu") as (runner, vision):
        for colour, size in zip(colours, sizes[:: 1 if thinking else -1], strict=True):
            image = open_image(Image.new("RGB", size, colour))
            marked = f"<|vision_start|>{'<|image_pad|>' * image.tokens}<|vision_end|>"
            prompt = (
                f"<|im_start|>user\n{marked}What colour is this?<|im_end|>\n<|im_start|>assistant\n{opening}"
            )
            reply = [int(prefill(runner, vision, tokenizer.encode(prompt), pad, [image], 256).argmax())]
            while len(reply) < 20 and reply[-1:] != tokenizer.encode("<|im_end|>"):
                reply.append(int(runner.extend(reply[-1:]).argmax()))
            assert tokenizer.decode(reply[:-1]).split("</think>")[-1].strip() == f"{colour.title()}."
