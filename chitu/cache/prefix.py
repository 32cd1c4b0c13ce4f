"""The pages that requests could share, as a tree of their keys."""

from collections.abc import Sequence

from chitu.protocol.page_keys import page_keys, root_key

ABSENT = -1


class Node:
    """One page of tokens after a given prefix. It lives while anything refers to it."""

    __slots__ = ("children", "key", "owner", "pages", "parent", "users", "writers")

    def __init__(self, parent: "Node | None", key: bytes, owner: str, groups: int) -> None:
        self.parent, self.key, self.owner = parent, key, owner
        self.children: dict[bytes, Node] = {}
        self.pages = [ABSENT] * groups  # where each group has this page's state
        self.users = 0  # waiting and running requests that start with this prefix
        self.writers = 0  # running requests that are about to compute it

    def prune(self) -> None:
        """Takes this node out of the tree if it is of no more use, and so on upwards."""
        node = self
        while node.parent and not (node.users or node.children or max(node.pages) > ABSENT):
            del node.parent.children[node.key]
            node = node.parent


class PrefixTree:
    def __init__(self, page_size: int, groups: int, lookahead: int) -> None:
        self.root = Node(None, b"", "", groups)
        self._page_size, self._groups, self._lookahead = page_size, groups, lookahead

    def extend(self, path: list[Node], tokens: list[int], extra_keys: Sequence[str]) -> None:
        """Lengthens a request's path to cover all the whole pages of its tokens."""
        node, parent = (path[-1], path[-1].key) if path else (self.root, root_key(extra_keys))
        for key in page_keys(parent, tokens, self._page_size, self._lookahead, len(path)):
            if key not in node.children:
                node.children[key] = Node(node, key, extra_keys[0], self._groups)
            node = node.children[key]
            node.users += 1
            path.append(node)

    def leave(self, path: list[Node]) -> None:
        for node in path:
            node.users -= 1
        if path:
            path[-1].prune()
        path.clear()
