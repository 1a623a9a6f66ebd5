"""Generate lshdb/kinds/tokeniser_2.npz, the character properties of tokeniser 2.

Usage: python -m tools.make_unicode_table      (on Python 3.15, whose Unicode is 17.0)

The table is part of the file format: a different one needs a new tokeniser version. Its layout is
in lshdb/kernels/sets/unicode.py. The properties are those of the Unicode Character Database,
© Unicode, Inc. (Unicode License v3), read through `unicodedata` and `regex`.
"""

import sys
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np
import regex

from lshdb.kernels.sets.ascii_lanes import PUNCTUATION, SYMBOLS
from lshdb.kernels.sets.unicode import LETTER, MARK, MAY_COMBINE, SEPARATOR, STANDALONE

UNICODE_VERSION = "17.0.0"
CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1)]
SCRIPTS_WITHOUT_SPACES = (
    *("Han", "Hiragana", "Katakana", "Bopomofo", "Yi", "Thai", "Lao", "Khmer", "Myanmar"),
    *("Tai_Le", "New_Tai_Lue", "Tai_Tham", "Tai_Viet", "Javanese", "Balinese"),
)
SPACELESS = regex.compile(
    "[ー\U00020000-\U0003fffd" + "".join(rf"\p{{{name}}}" for name in SCRIPTS_WITHOUT_SPACES) + "]"
)
EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Presentation}]")
VARIATION_SELECTOR = regex.compile(r"\p{Variation_Selector}")
# Symbols that Unicode classifies as punctuation.
OTHER_SYMBOLS = "§¶†‡‰‱\N{ARABIC PERCENT SIGN}\N{ARABIC DECIMAL SEPARATOR}"
# Typographic variants, which are replaced after NFKC.
VARIANTS = str.maketrans(
    dict.fromkeys("\N{HYPHEN}\N{FIGURE DASH}\N{EN DASH}\N{MINUS SIGN}", "-")
    | {"\N{FRACTION SLASH}": "/", "\N{MODIFIER LETTER APOSTROPHE}": "'"}
)


def classify_character(character: str) -> int:
    category = unicodedata.category(character)
    if character in SYMBOLS + PUNCTUATION:  # The kernel classifies these after folding.
        return LETTER
    if category[0] == "M":
        return MARK
    # Unassigned and private characters are kept, so texts that differ in them never look equal.
    if category[0] in "LN" or category in ("Cn", "Co", "Cs"):
        return STANDALONE if SPACELESS.match(character) or EMOJI.match(character) else LETTER
    is_symbol = category in ("Sm", "Sc", "So") or character in OTHER_SYMBOLS
    return STANDALONE if is_symbol or EMOJI.match(character) else SEPARATOR


def list_compositions() -> dict[str, dict[str, str]]:
    """Return the canonical composite of each pair, by its first and then its second character."""
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for composite in CHARACTERS:
        parts = unicodedata.normalize("NFD", composite)
        if len(parts) > 1 and unicodedata.normalize("NFC", parts) == composite:
            listed = [chr(int(code, 16)) for code in unicodedata.decomposition(composite).split()]
            if len(listed) != 2:  # A Hangul syllable of three letters composes in two steps.
                listed = [unicodedata.normalize("NFC", parts[:-1]), parts[-1]]
            first, second = listed
            pairs[first][second] = composite
    return pairs


def build_table() -> list[int]:
    pairs = list_compositions()
    seconds = {second for followers in pairs.values() for second in followers}
    table = [0] * (len(CHARACTERS) // 256)
    entries = []
    for character in CHARACTERS:
        folded = unicodedata.normalize("NFKC", character).casefold()
        folded = VARIATION_SELECTOR.sub("", folded).translate(VARIANTS)
        # A Hangul syllable is in its final form already, and composes further as it is.
        parts = character if "가" <= character <= "힣" else unicodedata.normalize("NFKD", character)
        if parts[0] == " ":  # A spacing accent, often typed as an apostrophe, leaves no mark.
            folded = parts = " "
        followers = "".join(map("".join, pairs.get(character, {}).items()))
        combining_class = unicodedata.combining(character)
        entry = classify_character(character)
        if parts[0] in seconds or unicodedata.combining(parts[0]):
            entry |= MAY_COMBINE
        if combining_class or followers or folded != character or parts != character:
            entry |= len(table) << 3
            table.append(combining_class)
            for text in (folded, parts, followers):
                table += [len(text), *map(ord, text)]
        entries.append(entry)
    offsets: dict[tuple[int, ...], int] = {}
    for page_index in range(len(CHARACTERS) // 256):
        page = tuple(entries[256 * page_index : 256 * page_index + 256])
        if page not in offsets:
            offsets[page] = len(table)
            table += page
        table[page_index] = offsets[page]
    return table


def main() -> None:
    if unicodedata.unidata_version != UNICODE_VERSION:
        sys.exit(f"this Python has Unicode {unicodedata.unidata_version}; use Python 3.15")
    target = Path(__file__).parents[1] / "lshdb" / "kinds" / "tokeniser_2.npz"
    np.savez_compressed(target, table=np.array(build_table(), "<u4"))


if __name__ == "__main__":
    main()
