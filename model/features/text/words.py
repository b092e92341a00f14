"""Free text to hashed words, in any script.

A word is a run of letters and digits. A symbol, or a character of a script without spaces, is a word by itself. A
word's token has 32 bits: the high ones are a hash of its stem, and the low ones of the whole word. No token is 0.
"""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from ...arrays import Array
from ...bit_mixing import GOLDEN_RATIO, SPLITMIX_FIRST
from ...compiled import compiled
from ...data.values import folded
from .markup import without_markup

STEM_SHIFT = 12  # bits. A word's token, shifted right by this, is the hash of its stem
_STEM_LETTERS = 5  # fewer join more forms of one word, and more unrelated words
# These two bound the CPU that a huge text can take. What lies beyond is cut unread.
_CHARACTERS_PER_WORD = 32  # of visible text, for each word that is wanted
_MARKUP_PER_CHARACTER = 16  # characters of raw text, for each visible one

# The kinds of character.
_GAP = 0  # between words
_LETTER = 1
_DIGIT = 2  # it makes its word a code, such as item17, whose stem is all of it
_ALONE = 3  # a word by itself
# Thai and Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character stands for one.
_UNSPACED = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF))


def hashed_words(texts: Sequence[str], most: int) -> Array:
    """The tokens of each text's first words, and then zeros: uint32 [texts, most].

    Markup, letter case and Unicode form do not count.
    """
    longest = most * _CHARACTERS_PER_WORD
    plain_texts = []
    for text in texts:
        visible = without_markup(text[: longest * _MARKUP_PER_CHARACTER])[:longest]
        plain_texts.append(folded(unicodedata.normalize("NFKC", visible)))
    code_points = np.frombuffer("".join(plain_texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    lengths = np.fromiter(map(len, plain_texts), np.int64, len(plain_texts))
    return _hash_words(code_points, lengths, _character_kinds(), most)


@functools.cache
def _character_kinds() -> Array:
    """The kind of each code point. The last entry stands for all higher ones, which are mostly emoji and rare Han."""
    by_category = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "S": _ALONE}  # Unicode's letters, marks, numbers, symbols
    categories = [unicodedata.category(chr(code))[0] for code in range(2**16)]
    kinds = np.array([by_category.get(category, _GAP) for category in categories], np.uint8)
    for first, last in _UNSPACED:
        kinds[first : last + 1] = _ALONE
    for punctuation in "!?%@#":
        kinds[ord(punctuation)] = _ALONE
    kinds[-1] = _ALONE
    kinds[ord("_")] = _DIGIT
    for gap in "|\N{VARIATION SELECTOR-16}\N{REPLACEMENT CHARACTER}":
        kinds[ord(gap)] = _GAP
    return kinds


@compiled(nogil=True)
def _hash_words(code_points: Array, lengths: Array, kinds: Array, most: int) -> Array:
    """Split texts into words: uint32 [texts, most], the tokens of each text's first words and then zeros.

    `code_points` has the texts one after another, with these `lengths`. `kinds` is from `_character_kinds`.
    """
    tokens = np.zeros((len(lengths), most), np.uint32)
    text_end = 0
    for text in range(len(lengths)):
        position = text_end
        text_end += lengths[text]
        count = 0
        while position < text_end and count < most:
            word_end, token = _read_word(code_points, position, text_end, kinds)
            if word_end == position:  # a gap
                position += 1
            else:
                tokens[text, count] = token
                count += 1
                position = word_end
    return tokens


@compiled(allocates=False, forceinline=True)
def _read_word(code_points: Array, start: int, text_end: int, kinds: Array) -> tuple[int, np.uint64]:
    """The end and the token of the word that begins at `start`. If a gap is there, the end is `start`."""
    word_hash = np.uint64(0)
    stem_hash = np.uint64(0)
    is_code = False
    end = start
    while end < text_end:
        kind = kinds[min(code_points[end], len(kinds) - 1)]
        if kind == _GAP or (kind == _ALONE and end > start):
            break
        word_hash = (word_hash ^ (word_hash >> np.uint64(29)) ^ np.uint64(code_points[end])) * GOLDEN_RATIO
        end += 1
        if kind == _DIGIT:
            is_code = True
        if is_code or end - start <= _STEM_LETTERS:  # codes such as item17 and item18 share no meaning
            stem_hash = word_hash
        if kind == _ALONE:
            break
    stem_bits = stem_hash >> np.uint64(32 + STEM_SHIFT)
    word_bits = (word_hash * SPLITMIX_FIRST) >> np.uint64(64 - STEM_SHIFT)
    token = (stem_bits << np.uint64(STEM_SHIFT)) | word_bits
    return end, max(token, np.uint64(1))
