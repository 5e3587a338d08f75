"""Splitting text into the terms and character n-grams that queries and items are matched on."""

import re
import unicodedata
from functools import lru_cache
from itertools import chain, pairwise

import Stemmer

_HAN = "\u3400-\u9fff\uf900-\ufaff"
_UNSPACED = f"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff{_HAN}"  # Thai, Lao, Burmese, Khmer, kana, Han
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_WORD = re.compile(f"[{_UNSPACED}]+|(?:[^\\W_{_UNSPACED}]|[{_INDIC}])+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_IS_HAN = re.compile(f"[{_HAN}]")
_DROPPED = re.compile("[\u0300-\u036f'’]")  # accents, and apostrophes within words
_STROKED_LETTERS = str.maketrans("đłøı", "dloi")
_CACHED_WORDS = 1 << 16
_CACHED_TEXTS = 1 << 15
_stemmer = Stemmer.Stemmer("english", 0)


def words_of(text: str) -> list[str]:
    """Without case and accents, so that Vietnamese typed without its marks still matches."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text).casefold().translate(_STROKED_LETTERS)
    return _WORD.findall(unicodedata.normalize("NFC", _DROPPED.sub("", text.lower())))


@lru_cache(_CACHED_TEXTS)
def terms_of(text: str) -> tuple[str, ...]:
    """Stemmed words. Scripts without spaces give pairs of characters, which needs no dictionary."""
    return tuple(chain.from_iterable(map(_word_terms, words_of(text))))


def ngrams_of(text: str) -> list[str]:
    """Distinct character trigrams, which survive typos. Scripts without spaces give their terms."""
    return list(dict.fromkeys(chain.from_iterable(map(_word_ngrams, words_of(text)))))


@lru_cache(_CACHED_WORDS)
def _word_terms(word: str) -> tuple[str, ...]:
    if not _IS_UNSPACED.match(word):
        return (_stemmer.stemWord(word),)
    pairs = tuple(map("".join, pairwise(word))) or (word,)
    return pairs + tuple(_IS_HAN.findall(word) if len(word) > 1 else ())  # one Han character is often a word


@lru_cache(_CACHED_WORDS)
def _word_ngrams(word: str) -> tuple[str, ...]:
    if _IS_UNSPACED.match(word):
        return _word_terms(word)
    padded = f" {word} "
    return tuple(padded[at : at + 3] for at in range(len(word)))
