"""Splitting text into the terms and character n-grams that queries and items are matched on."""

import re
import threading
import unicodedata
from functools import lru_cache
from itertools import chain, pairwise

import Stemmer
from cachetools import LRUCache, cached

# Which spellings count as one. A model keeps the version that it was trained with, and so its scores.
# 1: case, accents and compatibility forms. 2: also kana, Arabic and Hebrew marks, Korean compounds and product codes.
FOLDING = 2

_HAN = "\u3400-\u9fff\uf900-\ufaff"
_UNSPACED = f"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff{_HAN}"  # Thai, Lao, Burmese, Khmer, kana, Han
_HANGUL = "\uac00-\ud7a3"  # it has spaces, but not within a compound
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_WORD = {
    1: re.compile(f"[{_UNSPACED}]+|(?:[^\\W_{_UNSPACED}]|[{_INDIC}])+"),
    2: re.compile(f"[{_UNSPACED}]+|[{_HANGUL}]+|\\d+|(?:[^\\W\\d_{_UNSPACED}{_HANGUL}]|[{_INDIC}])+"),
}
_IS_UNSPACED = {1: re.compile(f"[{_UNSPACED}]"), 2: re.compile(f"[{_UNSPACED}{_HANGUL}]")}
_IS_SYLLABLE_WORD = re.compile(f"[{_HAN}{_HANGUL}]")  # one such character is often a word
_DROPPED = re.compile("[\u0300-\u036f'’]")  # accents, and apostrophes within words
_STROKED_LETTERS = str.maketrans("đłøı", "dloi")
_SIGNS = str.maketrans(dict.fromkeys("™℠№", " "))  # NFKD would make letters of them, and join those to the word
_KATAKANA_TO_HIRAGANA = 0x60
_VARIANTS = str.maketrans(
    {
        **{code: chr(code - _KATAKANA_TO_HIRAGANA) for code in range(0x30A1, 0x30F7)},
        **dict.fromkeys([*range(0x064B, 0x0660), 0x0670, 0x0640]),  # Arabic vowels, hamza and tatweel
        **dict.fromkeys([*range(0x0591, 0x05BE), 0x05BF, 0x05C1, 0x05C2, 0x05C7]),  # Hebrew points
        **dict.fromkeys([0x00AD, 0x200C, 0x200D, 0xFEFF]),  # the soft hyphen and joiners
        **dict(zip(map(ord, "ىیةکٱ"), "ييهكا", strict=True)),
        **{first + digit: str(digit) for first in (0x0660, 0x06F0) for digit in range(10)},
    }
)
_CACHED_WORDS = 1 << 15
_LONGEST_CACHED_WORD = 24
_CACHED_TEXT_BYTES = 16 << 20
_TERM_BYTES = 100  # about, with its share of the text
_stemmer = Stemmer.Stemmer("english", 0)
_recent_texts: LRUCache = LRUCache(_CACHED_TEXT_BYTES, lambda entry: _TERM_BYTES * (3 + len(entry[1])) + 4 * entry[0])


def words_of(text: str, folding: int = FOLDING) -> list[str]:
    """Without case and accents, so that Vietnamese typed without its marks still matches."""
    if not text.isascii():
        text = text.translate(_SIGNS) if folding > 1 else text
        text = unicodedata.normalize("NFKD", text).casefold().translate(_STROKED_LETTERS)
        text = text.translate(_VARIANTS) if folding > 1 else text
    return _WORD[folding].findall(unicodedata.normalize("NFC", _DROPPED.sub("", text.lower())))


def terms_of(text: str, folding: int = FOLDING) -> tuple[str, ...]:
    """Stemmed words. Scripts without spaces give pairs of characters, which needs no dictionary."""
    return _length_and_terms(text, folding)[1]


def ngrams_of(text: str, folding: int = FOLDING) -> list[str]:
    """Distinct character trigrams, which survive typos. Scripts without spaces give their terms."""
    return list(dict.fromkeys(chain.from_iterable(_pieces(word, folding)[1] for word in words_of(text, folding))))


@cached(_recent_texts, lock=threading.Lock())
def _length_and_terms(text: str, folding: int) -> tuple[int, tuple[str, ...]]:
    return len(text), tuple(chain.from_iterable(_pieces(word, folding)[0] for word in words_of(text, folding)))


def _pieces(word: str, folding: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Its terms and its n-grams. Only short, spaced words come again often enough to be cached."""
    if not _IS_UNSPACED[folding].match(word):
        return _spaced_pieces(word) if len(word) <= _LONGEST_CACHED_WORD else _spaced_pieces.__wrapped__(word)
    pairs = tuple(map("".join, pairwise(word))) or (word,)
    terms = pairs + tuple(_IS_SYLLABLE_WORD.findall(word) if len(word) > 1 else ())
    return terms, terms


@lru_cache(_CACHED_WORDS)
def _spaced_pieces(word: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    padded = f" {word} "
    return (_stemmer.stemWord(word),), tuple(padded[at : at + 3] for at in range(len(word)))
