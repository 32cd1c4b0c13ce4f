"""A radix tree of token sequences, a page of tokens to an edge."""

from array import array

ABSENT = -1


class Node:
    """One page of tokens after a given prefix. It lives while anything refers to it."""

    __slots__ = ("children", "key", "pages", "parent", "users", "writers")

    def __init__(self, parent: "Node | None", key: bytes, groups: int) -> None:
        self.parent, self.key = parent, key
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
        """A page's key has all the tokens that it depends on: `lookahead` more than its own."""
        self._key_length = page_size + lookahead
        self.root = Node(None, b"", groups)
        self._page_size, self._groups = page_size, groups

    def extend(self, path: list[Node], tokens: list[int]) -> None:
        """Lengthens a request's path to cover all the whole pages of its tokens."""
        size = self._page_size
        node = path[-1] if path else self.root
        for start in range(len(path) * size, len(tokens) - self._key_length + 1, size):
            key = array("i", tokens[start : start + self._key_length]).tobytes()
            if key not in node.children:
                node.children[key] = Node(node, key, self._groups)
            node = node.children[key]
            node.users += 1
            path.append(node)

    def leave(self, path: list[Node]) -> None:
        for node in path:
            node.users -= 1
        if path:
            path[-1].prune()
        path.clear()
