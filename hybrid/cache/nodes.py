"""The radix tree's nodes, and the functions that walk, split and prune it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from hybrid.kernels.tensor import Floats
from hybrid.runtime.snapshot import Segment, Tokens, clip, common_prefix


class WritePriority(IntEnum):
    NONE = 0  # the checkpoint is clean: there is nothing to write
    OPTIONAL = 1  # written only if its conversation has few checkpoints on disk
    REQUIRED = 2


@dataclass(eq=False)
class Checkpoint:
    states: tuple[Floats, ...] | None = None  # None while other checkpoints are evicted to fit these
    mrope_offset: int = 0
    likelihood: float = 0.0  # that the conversation's next prompt resumes here
    ends_turn: bool = False  # whether it was taken at the end of a prompt or of a reply
    reused: bool = False  # whether a request resumed from it, or it ends a conversation's later turn
    hits: int = 0  # the requests that resumed from it
    pins: int = 0  # the restores and disk writes in progress, during which it is not evicted
    priority: WritePriority = WritePriority.NONE
    flushed: bool = False  # whether it has been handed to the disk writer before
    write_at: float = math.inf  # when to write it, on `time.monotonic`
    catch_up_at: float = math.inf  # when to write it if the disk is far behind its conversation


@dataclass(eq=False)
class Node:
    """A checkpoint, or a point at which prompts diverge, with the edge that leads to it."""

    parent: "Node | None"
    stop: int
    tokens: Tokens  # the edge, which ends at position `stop`
    segments: tuple[Segment, ...] = ()  # the parts of the edge's KV that the tree holds, in order
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    checkpoint: Checkpoint | None = None
    last_request: int = 0  # the number of the last request whose prompt included this node
    last_length: int = 1  # that request's length in tokens
    saved: int = 0  # the disk has the KV of this node's prefix up to this position

    @property
    def start(self) -> int:
        return self.stop - len(self.tokens)

    def descendants(self) -> Iterator["Node"]:
        """Yields every descendant, each before its children."""
        stack = list(self.children.values())
        while stack:
            yield (node := stack.pop())
            stack += node.children.values()

    def prefix(self) -> Tokens:
        """Returns the tokens from the root to here."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return np.concatenate([node.tokens for node in reversed(nodes)])


def walk(root: Node, tokens: Tokens) -> list[tuple[Node, int]]:
    """Lists the root and each node whose edge the tokens enter, with the position up to which they match.

    That position is the node's `stop`, except where the tokens end or diverge inside the last edge.
    """
    path = [(node := root, at := 0)]
    while at == node.stop < len(tokens) and (child := node.children.get(int(tokens[at]))):
        node, at = child, at + common_prefix(child.tokens, tokens[at:])
        path.append((node, at))
    return path


def insert(root: Node, tokens: Tokens) -> Node:
    """Returns the node at the end of the tokens, which it adds if it is missing. A new edge has no KV."""
    node, known = walk(root, tokens)[-1]
    if known < node.stop:
        node = split(node, known)
    if known == len(tokens):
        return node
    child = node.children[int(tokens[known])] = Node(node, len(tokens), tokens[known:].copy())
    return child


def split(lower: Node, at: int) -> Node:
    """Splits a node's edge at a position, and returns the new parent. A MemoryError changes nothing."""
    head, tail = (part.copy() for part in np.split(lower.tokens, [at - lower.start]))
    above, below = clip(lower.segments, lower.start, at), clip(lower.segments, at, lower.stop)
    upper = Node(lower.parent, at, head, above, {int(tail[0]): lower}, saved=min(lower.saved, at))
    upper.last_request, upper.last_length = lower.last_request, lower.last_length
    if lower.parent:
        lower.parent.children[int(head[0])] = upper
    lower.parent, lower.tokens, lower.segments = upper, tail, below
    return upper


def prune(node: Node) -> None:
    """Removes a node that has no checkpoint and at most one child, and then any such ancestors."""
    while node.parent and not node.checkpoint and len(node.children) < 2:
        parent, first = node.parent, int(node.tokens[0])
        for child in node.children.values():
            child.tokens = np.concatenate([node.tokens, child.tokens])
            child.parent, child.segments = parent, node.segments + child.segments
            child.saved = max(child.saved, node.saved)
            parent.children[first] = child
        if not node.children:
            del parent.children[first]
        node.segments, node = (), parent
