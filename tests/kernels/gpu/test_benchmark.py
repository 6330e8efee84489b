import pytest

from hybrid.measure import speed
from tests.support.gpu import NAME, gpu_backend, gpu_check, tiny_hybrid


@pytest.mark.slow
def test_the_benchmark_reports_each_target_and_each_peer(tmp_path, tiny_model, monkeypatch, capsys):
    from bench import gpu

    def seconds(device, work):
        with device.active():
            work()
        return next(times)

    times = iter([2e-4, 5e-4])
    small = {
        "MAX_ROWS": 9,
        "KEY_HEADS": 1,
        "HEADS": 2,
        "SIZE": 16,
        "SERVED_TOKENS": 20,
        "DEPTH": 1,
        "ROUNDS": 1,
    }
    small |= {"timed": lambda work, rows: work(rows) or 9 + rows, "seconds": seconds}
    small["measure"] = lambda *args, decode_tokens: speed.measure(*args, prompt_tokens=1, decode_tokens=1)
    for name, value in small.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(gpu_check, "check_against_cpu", lambda *args: None)
    mixture = tiny_model("moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    with gpu_backend() as opened:
        gpu.benchmark(opened.device, tiny_hybrid(tmp_path).path, mixture.path)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith(f"model.gguf on {NAME}") and lines[4].endswith("70% in decoding")
    assert lines[5].startswith("served prefill of 20 tokens: ") and lines[5].endswith("the target is 5%")
    assert lines[6].startswith("verifying 4 tokens takes 1.30 steps, and 8 take 1.70")
    assert lines[8] == "with the experts on the CPU" and ", with cpu (" in lines[9]
    assert lines[-3] == "hybrid 200 us" and lines[-2].startswith("flash-linear-attention not run")
    assert lines[-1] == "transformers 500 us 2.50 times ours"
