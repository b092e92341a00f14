"""The entities' names for the hash table of `model/key_index.py`."""

from ...key_index import ABSENT, find, find_all, index_of, link, unlink

__all__ = ["ABSENT", "find", "find_all", "index_of", "link", "unlink"]
