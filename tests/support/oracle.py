"""Brute force in plain Python, sharing no code with lshdb."""

import unicodedata

import regex

STANDALONE = (
    r"[[[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{N}]]"
    r"\p{Extended_Pictographic}\p{Emoji_Presentation}]"
)
WORD = regex.compile(rf"(?V1){STANDALONE}\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{STANDALONE}]+")

# Tokeniser 2 is stated as patterns over one class letter for each character: a for an ASCII letter,
# L for another letter, 0 for a digit, S for a standalone character, + for an ASCII symbol.
CHARACTER = regex.compile(
    r"(?V1)(?<a>[a-z])|(?<digit>[0-9])|(?<symbol>[#$%&*+/<=>@\\^\|\~])|(?<punctuation>[\-.!])"
    rf"|(?<S>[{STANDALONE}\p{{Sm}}\p{{Sc}}\p{{So}}§¶†‡‰‱]\p{{M}}*)"
    r"|(?<L>[\p{L}\p{N}\p{M}])|(?s:.)"
)
COUNTED_PUNCTUATION = regex.compile(
    r"(?<![aLS.])\.(?=0)"  # 3.14
    r"|!(?==)|(?<=^|[ +=])!(?=[aL])"  # a != b, !a
    r"|(?<=[+=])-|-(?=[+=])"  # ->
    r"|(?<![aL-])-(?=\.?0)|(?<=^| )-(?=[aLS])"  # -250, -x
    r"|(?<=(?:0|(?<![aL0])a) )-(?= (?:0|a(?![aL0])))"  # n - 1
)
VARIANTS = str.maketrans("\u2010\u2012\u2013\u2212\u2044\u02bc", "----/'")


def fold_case(text):
    folded = unicodedata.normalize("NFKC", text).casefold()
    return regex.sub(r"\p{Variation_Selector}", "", folded)


def split_with_tokeniser_1(text):
    """Return the words, and the characters with one space for each run of separators."""
    folded = fold_case(text)
    runs = regex.findall(f"(?:{WORD.pattern[5:]})+", folded, regex.V1)
    return WORD.findall(folded), " ".join(runs)


def classify_character(match):
    if match[0] in "-.!=":
        return match[0]
    return {None: " ", "digit": "0", "symbol": "+"}.get(match.lastgroup, match.lastgroup)


def split_with_tokeniser_2(text):
    folded = fold_case(text.replace("\N{ACUTE ACCENT}", " ")).translate(VARIANTS)
    characters = list(CHARACTER.finditer(folded))
    classes = "".join(map(classify_character, characters))
    counted = {match.start() for match in COUNTED_PUNCTUATION.finditer(classes)}
    classes = regex.sub(r"[-.!]", lambda m: m[0] if m.start() in counted else " ", classes)

    def find_runs(pattern):
        spans = (match.span() for match in regex.finditer(pattern, classes))
        return ["".join(match[0] for match in characters[start:end]) for start, end in spans]

    return find_runs(r"S|[aL0.]+|[-+=!]+"), " ".join(find_runs(r"[^ ]+"))


def make_shingles(text, shingle="word:3", tokeniser=2):
    unit, size = shingle.split(":")
    words, characters = {1: split_with_tokeniser_1, 2: split_with_tokeniser_2}[tokeniser](text)
    if not words:
        return {text}
    units = characters if unit == "char" else words
    size = min(int(size), len(units))
    return {tuple(units[start : start + size]) for start in range(len(units) - size + 1)}


def compute_jaccard(a, b):
    a, b = set(a), set(b)
    return len(a & b) / len(a | b) if a or b else 1.0


def compute_containment(query, item):
    query, item = set(query), set(item)
    return len(query & item) / len(query) if query else float(not item)


def search_brute_force(items, query, threshold, k=None, score=compute_jaccard):
    """Return (id, score) for a dict of id to value: best first, ties in insertion order."""
    scored = [(id, score(query, value)) for id, value in items.items()]
    return sorted((hit for hit in scored if hit[1] >= threshold), key=lambda hit: -hit[1])[:k]


def get_scored_ids(hits):
    return [(hit.id, hit.score) for hit in hits]
