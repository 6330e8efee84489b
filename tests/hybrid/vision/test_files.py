"""Reading, converting and finding a vision encoder's files."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hybrid import hub
from hybrid.cli import main
from hybrid.convert import convert_mmproj
from hybrid.errors import ModelError, NotFoundError
from hybrid.hub import names, store
from hybrid.images import open_image
from hybrid.kernels.tensor import Type
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.vision import VisionModel
from hybrid.settings import Settings
from tests.support.mock_hub import mock_hub as mock_hub
from tests.support.models import open_runner, rewrite, tensor
from tests.support.vision import finish, noise


@pytest.fixture
def mmproj(seeing):
    return seeing.path.with_name("mmproj-model.gguf")


def embeddings(seeing, vision):
    runner = open_runner(seeing.path, "cpu")
    found = finish(VisionModel(vision, runner.backend).encode(open_image(noise(96, 64), 6)))
    runner.close()
    return found


def found_for(model, **settings):
    vision = hub.load(str(model), Settings(**settings))[1]
    return vision and vision.file.paths[0].name


def test_the_converted_encoder_is_what_llama_cpps_converter_made(oracle, tmp_path):
    assert convert_mmproj(oracle / "vision" / "vision-hf", tmp_path / "out.gguf")
    ours, theirs = read_gguf(tmp_path / "out.gguf"), read_gguf(oracle / "vision" / "mmproj-vision.gguf")
    a, b = (
        {n: (t.type, t.shape, t.data.tobytes()) for n, t in file.tensors.items()} for file in (ours, theirs)
    )
    assert a == b
    a, b = ({k: str(v) for k, v in file.metadata.items() if k.startswith("clip.")} for file in (ours, theirs))
    assert a == b


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("f16", 0.002), ("bf16", 0.03), ("q8_0", 0.08), ("q4_0", 0.08)]
)
def test_every_type_gives_the_embeddings_of_f32(seeing, mmproj, tmp_path, kind, tolerance):
    convert_mmproj(seeing.folder, tmp_path / "out.gguf", kind)
    vision, exact = read_mmproj(read_gguf(tmp_path / "out.gguf")), read_mmproj(read_gguf(mmproj))
    assert (vision.tensors["mm.0"].type.name, exact.tensors["mm.0"].type) == (
        kind.upper().replace("4", "8"),
        Type.F32,
    )
    np.testing.assert_allclose(embeddings(seeing, vision), embeddings(seeing, exact), 0, tolerance)


def test_an_encoder_inside_ollamas_file_is_used(seeing, mmproj, tmp_path):
    separate = read_mmproj(read_gguf(mmproj))
    renamed = {"position_embd": "pos_embed", "patch_embd": "patch_embed", "post_ln": "merger.norm"}
    renamed |= {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2", ".ln": ".norm"}
    renamed |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}

    def bundle(metadata, tensors):
        own = dict(separate.tensors)
        frames = np.stack([own.pop(name).floats() for name in ("v.patch_embd", "v.patch_embd.weight.1")], 2)
        for name, each in (own | {"v.patch_embd": tensor(frames.reshape(-1, 2, 16, 16), Type.F16)}).items():
            for ours, theirs in renamed.items():
                name = name.replace(ours, theirs)
            tensors[name if name.endswith(".bias") else f"{name}.weight"] = each
        sizes = {"block_count": 2, "embedding_length": 96, "attention.head_count": 4}
        metadata |= {f"qwen35.vision.{key}": size for key, size in sizes.items()}

    vision = hub.load(str(rewrite(seeing.path, tmp_path / "blob", bundle)), Settings())[1]
    np.testing.assert_allclose(embeddings(seeing, vision), embeddings(seeing, separate), 0, 1e-3)


def test_ollamas_projector_layer_is_found(seeing, mmproj, tmp_path):
    blobs, manifest = tmp_path / "OLLAMA_MODELS/blobs", tmp_path / "OLLAMA_MODELS/manifests/h/n/m/latest"
    blobs.mkdir(parents=True), manifest.parent.mkdir(parents=True)
    shutil.copy(seeing.path, blobs / "sha256-model"), shutil.copy(mmproj, blobs / "sha256-projector")
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{x}", "digest": f"sha256:{x}"}
        for x in ("model", "projector")
    ]
    manifest.write_text(json.dumps({"layers": layers}))
    assert found_for("ollama://h/n/m") == "sha256-projector"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda keys, _: keys.update({"clip.projector_type": "gemma3"}), "gemma3"),
        (lambda keys, _: keys.update({"clip.vision.patch_size": 14}), "patch_size is 14"),
        (lambda keys, _: keys.update({"clip.vision.attention.head_count": 5}), "5 heads"),
        (lambda keys, _: keys.update({"clip.vision.image_std": [0.0] * 3}), "image_std"),
        (lambda _, t: t.update({"v.deepstack.0.fc1.weight": t["mm.0.weight"]}), "Qwen3-VL"),
        (
            lambda _, t: t.update({"v.pre_ln.weight": t["v.post_ln.weight"]}),
            "v.pre_ln.weight is not implemented",
        ),
        (lambda _, t: t.pop("v.blk.1.ln2.bias"), "v.blk.1.ln2.bias is missing"),
        (lambda _, t: t.update({f"mm.2.{x}": t[f"mm.0.{x}"] for x in ("weight", "bias")}), "384 wide"),
    ],
)
def test_a_wrong_encoder_is_refused_if_named_and_skipped_if_not(seeing, mmproj, tmp_path, edit, words):
    model, wrong = shutil.copy(seeing.path, tmp_path), rewrite(mmproj, tmp_path / "mmproj.gguf", edit)
    with pytest.raises(ModelError, match=words):
        found_for(model, mmproj=wrong)
    assert found_for(model) is None


def test_the_likeliest_encoder_beside_the_model_is_taken(seeing, mmproj, tmp_path, caplog):
    model = shutil.copy(seeing.path, tmp_path / "Qwen3.5-2B-Q4_K_M.gguf")
    (tmp_path / "mmproj-cut.gguf").write_bytes(mmproj.read_bytes()[:5000])
    shutil.copy(mmproj, tmp_path / "mmproj-Qwen3.5-35B-A3B-F16.gguf")
    assert found_for(model) is None and "mmproj-cut.gguf" in caplog.text
    assert "--mmproj" in hub.why_no_vision(read_gguf(model), Settings())
    for name in (
        "mmproj-Other-F16.gguf",
        "mmproj-F32.gguf",
        "mmproj-F16.gguf",
        "Qwen3.5-2B.mmproj-Q8_0.gguf",
    ):
        shutil.copy(mmproj, tmp_path / name)
        assert found_for(model) == name
    assert (found_for(model, images=False), found_for(model, mmproj=mmproj)) == (None, mmproj.name)
    with pytest.raises(NotFoundError):
        found_for(model, mmproj=tmp_path / "absent.gguf")


def test_a_safetensors_model_converted_for_text_gets_its_encoder_later(seeing):
    path = hub.resolve(str(seeing.folder))
    before = path.stat().st_mtime_ns
    assert found_for(seeing.folder, images=False) is None and not names.mmproj_beside(path).exists()
    assert found_for(seeing.folder) == "mmproj-source.gguf" and path.stat().st_mtime_ns == before
    assert [(model.path, model.vision) for model in hub.local_models()[1:]] == [(path, True)]


@pytest.fixture
def repository(mock_hub, seeing, mmproj):
    files = dict.fromkeys(["m-Q4_K_M.gguf", "Q8_0/m-Q8_0.gguf"], seeing.path.read_bytes())
    mock_hub.repos["org/m"] = files | {"mmproj-F32.gguf": b"unwanted", "mmproj-F16.gguf": mmproj.read_bytes()}
    return store.own_folder("org/m")


def test_a_repository_brings_its_encoder_which_goes_with_its_last_model(repository, mock_hub):
    assert found_for("org/m:Q8_0") == found_for("org/m:Q4_K_M") == "mmproj-F16.gguf"
    assert [name for name, _ in mock_hub.transfers()] == ["m-Q8_0.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf"]
    size = sum(len(mock_hub.repos["org/m"][name]) for name in ("m-Q4_K_M.gguf", "mmproj-F16.gguf"))
    assert [(model.size, model.vision) for model in hub.local_models()[1:]] == [(size, True)] * 2
    hub.remove("org/m:Q8_0")
    assert hub.remove("org/m:Q4_K_M") == size and not list(repository.rglob("*.gguf"))


def test_a_model_pulled_without_its_encoder_needs_no_network_until_pulled_again(repository, mock_hub):
    path = hub.pull("org/m:Q4_K_M", images=False)
    mock_hub.requests.clear()
    assert found_for("org/m:Q4_K_M") is None and hub.pull("org/m:Q4_K_M", offline=True) == path
    assert not mock_hub.requests and "hybrid pull" in hub.why_no_vision(read_gguf(path), Settings())
    mock_hub.refusal = 403
    assert hub.pull("org/m:Q4_K_M") == path
    mock_hub.refusal = None
    hub.pull("org/m:Q4_K_M")
    assert found_for("org/m:Q4_K_M", offline=True) == "mmproj-F16.gguf"


def test_a_remote_encoder_is_described_without_being_kept(repository, mmproj):
    settings = Settings()
    assert hub.peek_with_vision("org/m:Q8_0", settings)[1].config == read_mmproj(read_gguf(mmproj)).config
    assert hub.peek_with_vision("org/m:Q8_0", replace(settings, images=False))[1] is None
    assert not repository.exists()


def test_the_commands_know_of_the_encoder(seeing, tmp_path, capsys):
    def output(*argv):
        capsys.readouterr()
        assert main(list(map(str, argv))) == 0
        return capsys.readouterr().out

    out = tmp_path / "out.gguf"
    assert "mmproj-out.gguf" in output("convert", seeing.folder, out)
    assert "mmproj" not in output("convert", seeing.folder, tmp_path / "text.gguf", "--no-images")
    assert "2 blocks of 96" in output("inspect", seeing.folder)
    assert json.loads(output("inspect", out, "--json"))["vision"]["path"] == str(tmp_path / "mmproj-out.gguf")
    none, usual, large = (
        json.loads(output("serve", "plan", out, "--json", "--cache-ram", 0, *flags))
        for flags in (["--no-images"], [], ["--image-tokens", 4096])
    )
    assert 0 == none["vision"] < usual["vision"] < large["vision"]
    assert usual["total"] - none["total"] == usual["vision"]
    assert main(["serve", "plan", str(out), "--no-images", "--mmproj", "x"]) == 2
    assert main(["serve", "plan", str(out), "--image-tokens", "0"]) == 2
