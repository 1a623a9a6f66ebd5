"""A bounded diff of two values, as runs of equal, changed and omitted text."""

import re
from difflib import SequenceMatcher
from itertools import compress, count
from operator import ne
from typing import Literal, NamedTuple

# A Chinese, Japanese or Thai letter, a word or any other character, with the space after it.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_find_tokens = re.compile(rf"(?:[^\W{_UNSPACED}]{{1,80}}|.)\s{{0,80}}", re.DOTALL).findall
_find_spaced_tokens = re.compile(r"(?:\S{1,80}|.)\s{0,80}", re.DOTALL).findall

# These bound the time spent on one pair and the size of the page.
_MAX_COMPARED_CHARACTERS = 200_000
_MAX_COMPARED_TOKENS = 4000
_MAX_EXCERPTS = 6
_MAX_CHANGED_TOKENS = 60
_CONTEXT_TOKENS = 14
_PASSAGE_MARGIN = 5


class Run(NamedTuple):
    text: str
    role: Literal["same", "changed", "omitted"]


class Excerpt(NamedTuple):
    """Corresponding ranges of the two texts."""

    left: list[Run]
    right: list[Run]


class Comparison(NamedTuple):
    excerpts: list[Excerpt]
    identical: bool
    complete: bool  # The excerpts show every difference.


def compare_texts(a: str, b: str, *, prose: bool = True) -> Comparison:
    """Diff `a` and `b`, omitting long ranges that differ only in whitespace.

    With `prose` the unit is a word; otherwise it is a whitespace-separated token.
    """
    tokenise = _find_tokens if prose else _find_spaced_tokens
    # Start near the first difference, however deep in the text it lies.
    differing_offsets = compress(count(), map(ne, a, b, strict=False))
    prefix_length = 0 if a == b else next(differing_offsets, min(len(a), len(b)))
    start = max(0, prefix_length - 40 * _CONTEXT_TOKENS)
    x, y = (tokenise(text[start : start + _MAX_COMPARED_CHARACTERS]) for text in (a, b))
    if a == b or a.split() == b.split():
        left, right = (_truncate_tokens(tokens, "same", 3 * _CONTEXT_TOKENS) for tokens in (x, y))
        return Comparison([Excerpt(left, right)], identical=a == b, complete=True)

    x_words, y_words = (list(map(str.strip, tokens[:_MAX_COMPARED_TOKENS])) for tokens in (x, y))
    opcodes = SequenceMatcher(None, x_words, y_words).get_opcodes()
    complete = max(len(a), len(b)) <= start + _MAX_COMPARED_CHARACTERS
    if max(len(x), len(y)) > _MAX_COMPARED_TOKENS or not complete:
        # A last change may be only where the two windows end.
        if len(opcodes) > 2 and opcodes[-1][0] != "equal":
            opcodes.pop()
        _, _, x_end, _, y_end = opcodes[-1]
        complete = a[start + len("".join(x[:x_end])) :] == b[start + len("".join(y[:y_end])) :]

    excerpts = [Excerpt([], [])]
    for opcode_index, (operation, x_start, x_end, y_start, y_end) in enumerate(opcodes):
        sides = x[x_start:x_end], y[y_start:y_end]
        if operation != "equal":
            for runs, tokens in zip(excerpts[-1], sides, strict=True):
                runs.extend(_truncate_tokens(tokens, "changed", _MAX_CHANGED_TOKENS))
        else:
            _add_context(excerpts, sides, opcode_index == 0, opcode_index == len(opcodes) - 1)
        if len(excerpts) > _MAX_EXCERPTS or len(excerpts[-1].left) > _MAX_CHANGED_TOKENS:
            return Comparison(excerpts[:_MAX_EXCERPTS], identical=False, complete=False)
    return Comparison(excerpts, identical=False, complete=complete)


def extract_passage(text: str, item: str) -> str:
    """Return the part of `text` that aligns with `item` at their longest common run of words."""
    text_tokens, item_tokens = _find_tokens(text), _find_tokens(item)
    text_words, item_words = (
        [token.strip().casefold() for token in tokens] for tokens in (text_tokens, item_tokens)
    )
    match = SequenceMatcher(None, text_words, item_words).find_longest_match()
    start = match.a - match.b
    return "".join(
        text_tokens[max(0, start - _PASSAGE_MARGIN) : start + len(item_tokens) + _PASSAGE_MARGIN]
    )


def compare_elementwise(a: str, b: str) -> Comparison:
    """Compare two vectors or codes, written with spaces, from near their first difference."""
    x, y = a.split(), b.split()
    changed = [index for index, (p, q) in enumerate(zip(x, y, strict=True)) if p != q]
    start = max(0, changed[0] - _CONTEXT_TOKENS) if changed else 0
    indices = range(start, min(start + 3 * _CONTEXT_TOKENS, len(x)))
    excerpt = Excerpt([], [])
    for runs, numbers in zip(excerpt, (x, y), strict=True):
        runs.extend([Run("… ", "omitted")] if start else [])
        for index in indices:
            runs.append(Run(numbers[index], "same" if x[index] == y[index] else "changed"))
            runs.append(Run(" ", "same"))
        runs.extend([Run("…", "omitted")] if indices.stop < len(x) else [])
    return Comparison([excerpt], not changed, complete=not changed or changed[-1] in indices)


def _add_context(
    excerpts: list[Excerpt], sides: tuple[list[str], list[str]], is_first: bool, is_last: bool
) -> None:
    """Append an equal range; a long one ends the excerpt and starts the next."""

    def append_range(token_range: slice, before: list[Run], after: list[Run]) -> None:
        for runs, tokens in zip(excerpts[-1], sides, strict=True):
            text = "".join(tokens[token_range])
            runs.extend([*before, Run(text.rstrip() if after else text, "same"), *after])

    if len(sides[0]) <= 3 * _CONTEXT_TOKENS:
        append_range(slice(None), [], [])
        return
    if not is_first:
        append_range(slice(_CONTEXT_TOKENS), [], [Run(" …", "omitted")])
    if not is_first and not is_last:
        excerpts.append(Excerpt([], []))
    if not is_last:
        append_range(slice(-_CONTEXT_TOKENS, None), [Run("… ", "omitted")], [])


def _truncate_tokens(tokens: list[str], role: Literal["same", "changed"], limit: int) -> list[Run]:
    text = "".join(tokens[:limit])
    words = text.rstrip()
    end = Run(" … ", "omitted") if len(tokens) > limit else Run(text[len(words) :], "same")
    return [run for run in (Run(words, role), end) if run.text]
