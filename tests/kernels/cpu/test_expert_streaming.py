"""A mixture of experts that is streamed from disk gives the bits that it gives in memory."""

import multiprocessing
import os
import re
import shutil
import threading
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import hybrid
from bench.models.shape_model import SHAPES, header
from hybrid import Progress, host
from hybrid.engine import scheduler
from hybrid.kernels.cpu import CpuBackend, abi, expert_stream
from hybrid.kernels.cpu.expert_backend import StreamingBackend, StreamingPlan
from hybrid.kernels.cpu.expert_cache import ExpertCache
from hybrid.kernels.ops import Streaming
from hybrid.kernels.tensor import ReadError, Type
from hybrid.models.draft_vocab import DraftVocab, DraftVocabHead
from hybrid.models.weights import load_weights
from hybrid.request import Request
from hybrid.runtime import memory
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.support.models import likeliest, rewrite, tensor
from tests.support.spies import runner_of
from tests.support.systems import needs_posix

TOKENS = np.random.default_rng(0).integers(300, size=400).tolist()


@pytest.fixture(scope="module")
def path(tiny_model, tmp_path_factory):
    """40 experts a layer, of three types, merged and with scales."""

    def edit(metadata, tensors):
        for layer, kind in enumerate([Type.Q4_0, Type.Q8_0]):
            halves = [tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight").floats() for part in ("gate", "up")]
            tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = tensor(np.concatenate(halves, axis=1), kind)
            tensors[f"blk.{layer}.ffn_down_exps.scale"] = tensor(np.linspace(0.5, 2, 40))

    built = tiny_model("moe", mtp=True, num_experts=40, num_experts_per_tok=3)
    return rewrite(built.path, tmp_path_factory.mktemp("streamed") / "model.gguf", edit)


def open_runner(path, share=None, keep_free=0):
    """`share` of the experts fit in memory. Without it, the back end is the ordinary one."""
    weights, library = load_weights(path), abi.load_library()
    size, isa = (
        memory.weight_bytes(weights, lambda name: name.endswith("_exps")),
        abi.runnable_isas(library)[0],
    )
    if share is None:
        return Runner(weights, CpuBackend(library, isa, 2), mtp=True)
    plan = StreamingPlan(size, int(share * size), keep_free, rows=2048)
    return Runner(weights, StreamingBackend(library, isa, 2, None, plan), mtp=True)


def converse(runner):
    found = [runner.extend(TOKENS[:350]).copy(), runner.verify(TOKENS[350:356]).copy()]
    runner.keep({0: 4})
    found += [runner.extend([token]).copy() for token in TOKENS[354:370]]
    return [*found, likeliest(runner, 5, 3), runner.extend(TOKENS[370:]).copy()]


@pytest.fixture(scope="module")
def wanted(path):
    with closing(open_runner(path)) as runner:
        return converse(runner)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 2])
def test_the_results_are_bit_identical_however_few_experts_fit(path, wanted, share):
    with closing(open_runner(path, share)) as runner:
        np.testing.assert_equal(converse(runner), wanted)
        assert runner.backend.streaming.resident_bytes <= runner.backend.streaming.budget
    assert runner.backend.streaming.resident_bytes == 0


def test_a_long_prompt_reads_each_expert_once_at_most_and_flushes_none(path):
    with closing(open_runner(path, 0.5)) as runner:
        figures, tensors = runner.backend.streaming, load_weights(path).tensors
        size = sum(t.data.nbytes for name, t in tensors.items() if re.match(r"blk.[0-3].*_exps", name))
        runner.extend(TOKENS * 4)
        first = figures.bytes_read
        assert 0.8 * size < first <= size and figures.hits == 0
        runner.extend(TOKENS * 4)
        assert figures.bytes_read - first < 0.7 * size and figures.hits > 40


def test_experts_in_steady_use_displace_those_of_an_earlier_prompt():
    cache, old, new = ExpertCache(8, 64), np.arange(8) < 2, np.arange(8) == 5
    cache.resize(2)
    cache.count_uses(np.int32(old * 3), rows=3)
    assert all(cache.admit(expert, old) is not None for expert in (0, 1))
    admitted = []
    for _ in range(3):
        cache.count_uses(np.int32(new), rows=1)
        admitted.append(cache.admit(5, new) is not None)
    assert admitted == [False, False, True] and cache.held.sum() == 2


def test_the_cache_gives_memory_back_when_it_runs_short_and_takes_it_again(path, wanted, monkeypatch):
    monkeypatch.setattr(expert_stream, "CHECK_SECONDS", 0)
    with closing(open_runner(path, 2, keep_free=1 << 30)) as runner:
        resident = []
        for available in (1 << 31, 0, 1 << 31):
            monkeypatch.setattr(host, "available", lambda available=available: available)
            runner.reset()
            np.testing.assert_array_equal(runner.extend(TOKENS[:350]), wanted[0])
            resident.append(runner.backend.streaming.resident_bytes)
    assert resident[0] == resident[2] > resident[1] == 0


@pytest.mark.parametrize("after", [0, 30, 90])
def test_progress_is_reported_inside_a_pass_and_can_cancel_it(path, wanted, after):
    def cancel(share):
        shares.append(share)
        if len(shares) > after:
            raise KeyboardInterrupt

    with closing(open_runner(path, 0)) as runner:
        shares, runner.backend.streaming.on_progress = [], cancel
        with pytest.raises(KeyboardInterrupt):
            runner.extend(TOKENS)
        shares.clear()
        runner.backend.streaming.on_progress = shares.append
        np.testing.assert_array_equal(runner.extend(TOKENS[:350]), wanted[0])
    assert shares == sorted(shares) and shares[-1] == 1


def test_a_read_error_fails_one_step_by_name_and_leaves_nothing_half_read(path, wanted, monkeypatch):
    def read_into(*arguments, real=host.read_into):
        if next(reads) > 20:
            raise OSError(5, "Input/output error")
        return real(*arguments)

    with closing(open_runner(path, 2)) as runner:
        with monkeypatch.context() as patch:
            reads = iter(range(10_000))
            patch.setattr(host, "read_into", read_into)
            with pytest.raises(
                ReadError, match=r"blk\.0\.ffn_\w+_exps\.weight from .*model\.gguf: Input/output"
            ):
                runner.extend(TOKENS)
        np.testing.assert_equal(converse(runner), wanted)


@needs_posix("changing a mapped file")
def test_a_file_that_is_replaced_is_still_read_and_one_cut_short_is_an_error(path, wanted, tmp_path):
    with closing(open_runner(shutil.copy(path, tmp_path / "a"), 0)) as runner:
        (tmp_path / "a").rename(tmp_path / "b")
        (tmp_path / "a").write_bytes(bytes(path.stat().st_size))
        np.testing.assert_equal(converse(runner), wanted)
        os.truncate(tmp_path / "b", 0)  # a read through the mapping would now end the process
        with pytest.raises(ReadError, match="cut short"):
            runner.extend([1])


@pytest.mark.parametrize("part", ["vision encoder", "draft vocabulary"])
def test_what_loads_at_its_first_use_fails_by_name_too_if_the_disk_has_gone(monkeypatch, part):
    with hybrid.load("demo", backend="cpu", threads=1, cache_disk=0) as session:
        session.finish_loading()
        runner = runner_of(session)
        monkeypatch.setattr(runner.backend, "streaming", Streaming(0, 0))
        monkeypatch.setattr(host, "read_at", mock.Mock(side_effect=OSError(5, "Input/output error")))
        with pytest.raises(ReadError, match=r"demo\.gguf: Input/output"):
            if part == "vision encoder":
                session.chat("What is this?", images=[Image.new("RGB", (64, 64))])
            else:
                head = session.weights.tensors["token_embd"]
                DraftVocabHead(runner.backend, head, DraftVocab([], session.config.vocab), None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_posix("fork")
def test_a_forked_child_streams_too(path, wanted):
    with closing(open_runner(path, 0)) as runner:
        runner.extend([1])
        runner.reset()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_equal(converse(runner), wanted)
        )
        child.start()
        child.join()
    assert child.exitcode == 0


def test_a_session_streams_with_no_flag_and_the_plan_says_so(path, monkeypatch, caplog):
    def reply():
        with hybrid.load(path, gpu=False, threads=1, cache_disk=0) as session:
            return session.chat("in the " * 100, max_tokens=6, temperature=0, logprobs=1).choices[0].tokens

    in_memory = reply()
    monkeypatch.setattr(memory, "PACKED_SHARE", 0)
    assert reply() == in_memory and "streamed" in caplog.text


def test_a_session_reports_progress_inside_one_long_step_and_cancels_there(path, monkeypatch):
    def cancelling(*arguments, real=host.read_into):
        cancel.set()
        return real(*arguments)

    monkeypatch.setattr(memory, "PACKED_SHARE", 0)
    monkeypatch.setattr(scheduler, "REPORT_SECONDS", 0)
    request, cancel = Request(prompt=TOKENS * 4, max_tokens=1), threading.Event()
    with hybrid.load(path, gpu=False, threads=1, cache_disk=0, cache_ram=0) as session:
        with monkeypatch.context() as patch:
            patch.setattr(host, "read_into", cancelling)
            assert list(session.events(session.prepare(request), cancel))[-1].reason == "cancelled"
        figures = session.streaming
        assert figures.hits + figures.misses <= 40  # the first layer's
        read = [
            event.read for event in session.events(session.prepare(request)) if isinstance(event, Progress)
        ]
        assert read == sorted(read) and any(0 < count < 1500 for count in read)
        assert figures.hits + figures.misses <= 40 * 5  # four layers, once


@pytest.mark.parametrize("context", [4096, None])
def test_the_plan_of_a_published_model_stays_within_the_memory(monkeypatch, context):
    for measure in ("available", "physical"):
        monkeypatch.setattr(host, measure, lambda: 13 * 10**9)
    weights = header(SHAPES["35b"], "Q4_K_M")
    memory.check_fit(weights)
    plan = memory.plan(weights, Settings(context_length=context))
    assert 11.5e9 < plan.total < 12.6e9 and plan.runs and not plan.fits
    assert plan.weights + plan.streamed == memory.weight_bytes(weights) and 9e9 < plan.weights < 11e9
    assert "streams the rest from disk" in memory.report(plan)


def test_steps_are_shorter_where_their_buffers_would_take_the_experts_memory(monkeypatch):
    weights, rows = header(SHAPES["35b"], "Q4_K_M"), []
    for gigabytes in (13, 5, 3):
        monkeypatch.setattr(host, "available", lambda size=gigabytes * 10**9: size)
        rows.append(memory.plan_streaming(weights, Settings()).rows)
    assert rows == [4096, 2048, 1024]
