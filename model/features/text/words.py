"""Free text to hashed words, in any script."""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...data.values import folded
from .markup import without_markup

STEM_SHIFT = 12  # a word's hash, shifted right by this, is that of its stem
_STEM_LETTERS = 5
_CHARACTERS_PER_WORD = 32  # what lies beyond is cut unread
_MARKUP_PER_CHARACTER = 16
_GAP, _LETTER, _DIGIT, _ALONE = range(4)
# Thai and Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character stands for one.
_UNSPACED = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF))


def hashed_words(texts: Sequence[str], most: int) -> Array:
    """uint32 [texts, most]: each text's first words, and then zeros. Letter case and Unicode form do not count."""
    length = most * _CHARACTERS_PER_WORD
    seen = (without_markup(text[: length * _MARKUP_PER_CHARACTER])[:length] for text in texts)
    plain = [folded(unicodedata.normalize("NFKC", text)) for text in seen]
    characters = np.frombuffer("".join(plain).encode("utf-32-le", "surrogatepass"), np.uint32)
    return _hash_words(characters, np.fromiter(map(len, plain), np.int64, len(plain)), _character_kinds(), most)


@functools.cache
def _character_kinds() -> Array:
    """By code point. The last entry stands for all higher ones, which are mostly emoji and rare Han."""
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "S": _ALONE}
    kinds = np.array([by_category.get(unicodedata.category(chr(code))[0], _GAP) for code in range(2**16)], np.uint8)
    for first, last in _UNSPACED:
        kinds[first : last + 1] = _ALONE
    kinds[[*map(ord, "!?%@#"), -1]] = _ALONE
    kinds[ord("_")] = _DIGIT
    kinds[[ord("|"), 0xFE0F, 0xFFFD]] = _GAP  # the second asks for an emoji in colour, and the third marks damage
    return kinds


@compiled(nogil=True)
def _hash_words(characters: Array, lengths: Array, kinds: Array, most: int) -> Array:
    u = np.uint64
    words, end = np.zeros((len(lengths), most), np.uint32), 0
    for row in range(len(lengths)):
        at, end, count = end, end + lengths[row], 0
        while at < end and count < most:
            start, whole, stem, is_code = at, u(0), u(0), False
            while at < end:
                kind = kinds[min(characters[at], len(kinds) - 1)]
                if kind == _GAP or (kind == _ALONE and at > start):
                    break
                whole = (whole ^ (whole >> u(29)) ^ u(characters[at])) * u(0x9E3779B97F4A7C15)
                at, is_code = at + 1, is_code or kind == _DIGIT
                if is_code or at - start <= _STEM_LETTERS:  # codes such as item17 and item18 share no meaning
                    stem = whole
                if kind == _ALONE:
                    break
            if at == start:
                at += 1
                continue
            ending = (whole * u(0xBF58476D1CE4E5B9)) >> u(64 - STEM_SHIFT)
            words[row, count] = max(stem >> u(32 + STEM_SHIFT) << u(STEM_SHIFT) | ending, u(1))
            count += 1
    return words
