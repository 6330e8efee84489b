"""Watches what goes through a runner."""


def spy_on_passes(monkeypatch, runner):
    """Returns a list that gets each forward pass's chunks, by place."""
    passes, forward = [], runner.forward

    def spy(chunks, output):
        passes.append({slot: list(rows) for slot, rows in chunks.items()})
        return forward(chunks, output)

    monkeypatch.setattr(runner, "forward", spy)
    return passes


def rows_in(passes):
    return sum(len(rows) for chunks in passes for rows in chunks.values())
