"""Detection of the measured trait from a column's name. Only whole words match, so "amaranth" is not "anth"."""

import re

_TRAIT_PATTERNS = {
    "anthocyanin": r"anth|anthocyan(?:in)?s?|anthocyanes",
    "chlorophyll": r"spad|[tl]?chl[ab]{0,2}|chloro(?:phylle?s?|fila)?|cab|ccm|cci|lcc",
}


def is_spad(column_name: str) -> bool:
    """Return whether `column_name` contains the word SPAD, in any letter case."""
    return _contains_word(column_name, "spad")


def detect_trait(column_name: str) -> str | None:
    """Return "anthocyanin" or "chlorophyll" if `column_name` names that trait, otherwise None."""
    return next((trait for trait, pattern in _TRAIT_PATTERNS.items() if _contains_word(column_name, pattern)), None)


def _contains_word(column_name: str, pattern: str) -> bool:
    """Return whether a whole word of `column_name` matches `pattern`.

    A word also ends where the letter case changes, as in meanSPAD, LeafChl and SPADvalue.
    """
    word_patterns = (r"[A-Za-z]+", r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", r"[A-Z]{2,}")
    return any(
        re.fullmatch(pattern, word.lower())
        for word_pattern in word_patterns
        for word in re.findall(word_pattern, column_name)
    )
