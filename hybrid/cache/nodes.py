"""Builds and walks the prefix tree of checkpoints. A node is a checkpoint, or a fork between prompts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from hybrid.kernels.tensor import Floats
from hybrid.runtime.snapshot import Segment, Tokens, clip, common_prefix


class WritePriority(IntEnum):
    """Says whether a checkpoint is to be written to disk once its conversation rests."""

    NONE = 0
    OPTIONAL = 1  # if the conversation has few checkpoints on disk
    FIRM = 2


@dataclass(eq=False)
class Checkpoint:
    states: tuple[Floats, ...] | None = None  # None while room is made for them
    mrope_offset: int = 0
    odds: float = 0.0  # that the conversation's next prompt resumes here
    tip: bool = False  # whether it was once the end of a conversation
    reused: bool = False  # whether a request has resumed from it, or it ends a conversation that went on
    loans: int = 0  # it is not evicted while it is being restored or written
    debt: WritePriority = WritePriority.NONE
    offered: bool = False  # whether the debt has been paid before
    due: float = math.inf  # when the debt is, on `time.monotonic`
    early: float = math.inf  # when to write it if the disk has fallen far behind


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    stop: int
    tokens: Tokens  # the edge, which ends at position `stop`
    segments: tuple[Segment, ...] = ()  # those of the edge's keys and values that the tree holds, in order
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    checkpoint: Checkpoint | None = None
    used: int = 0  # the last request that passed through
    length: int = 1  # that request's tokens
    saved: int = 0  # the position up to which the keys and values on the way here are on disk

    @property
    def start(self) -> int:
        return self.stop - len(self.tokens)

    def below(self) -> Iterator["Node"]:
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


def along(root: Node, tokens: Tokens) -> list[tuple[Node, int]]:
    """Lists the root and the nodes that the tokens enter, each with the position up to which they match.

    That is the node's `stop`, except that the tokens may end or turn off inside the last edge.
    """
    path = [(node := root, at := 0)]
    while at == node.stop < len(tokens) and (child := node.children.get(int(tokens[at]))):
        node, at = child, at + common_prefix(child.tokens, tokens[at:])
        path.append((node, at))
    return path


def reach(root: Node, tokens: Tokens) -> Node:
    """Returns the node after the tokens, making it if need be. A new edge has no keys and values."""
    node, known = along(root, tokens)[-1]
    if known < node.stop:
        node = split(node, known)
    if known == len(tokens):
        return node
    child = node.children[int(tokens[known])] = Node(node, len(tokens), tokens[known:].copy())
    return child


def split(lower: Node, at: int) -> Node:
    """Cuts a node's edge, and returns the new node above it. The copies come first, as they may fail."""
    head, tail = (part.copy() for part in np.split(lower.tokens, [at - lower.start]))
    above, below = clip(lower.segments, lower.start, at), clip(lower.segments, at, lower.stop)
    upper = Node(lower.parent, at, head, above, {int(tail[0]): lower}, None, lower.used, lower.length)
    upper.saved = min(lower.saved, at)
    if lower.parent:
        lower.parent.children[int(head[0])] = upper
    lower.parent, lower.tokens, lower.segments = upper, tail, below
    return upper


def prune(node: Node) -> None:
    """Removes a node, and then its ancestors, for as long as they are neither checkpoint nor fork."""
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
