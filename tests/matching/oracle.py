"""Brute-force versions of the documented scores and rules. They share no code with lshdb."""

import math
import random
from collections import Counter


def count_terms(text):
    """`text` has only lower-case letters, digits and spaces."""
    padded_words = [f"  {word}  " for word in text.split()]
    terms = Counter(word[n : n + 3] for word in padded_words for n in range(len(word) - 2))
    return terms + Counter(("number", word) for word in text.split() if not word.isalpha())


def make_scorer(texts):
    counts = {text: count_terms(text) for text in set(texts) if text.strip()}
    frequencies = Counter(term for terms in counts.values() for term in terms)
    vectors = {
        text: {
            term: min(count, 1.5)
            * (2 if isinstance(term, tuple) else 1)
            * (math.log((1 + len(counts)) / (1 + frequencies[term])) + 1)
            for term, count in terms.items()
        }
        for text, terms in counts.items()
    }
    norms = {text: math.hypot(*vector.values()) for text, vector in vectors.items()}

    def compute_score(a, b):
        if a not in vectors or b not in vectors:
            return 0.0
        dot_product = sum(weight * vectors[b].get(term, 0) for term, weight in vectors[a].items())
        return round(dot_product / (norms[a] * norms[b]), 8)

    return compute_score


def join_by_brute_force(left, right, threshold, k, one_to_one):
    compute_score = make_scorer(left + right)
    ranked_pairs = sorted(
        (-score, a != b, left.index(a), right.index(b), left_row, right_row)
        for left_row, a in enumerate(left)
        for right_row, b in enumerate(right)
        if (score := compute_score(a, b)) >= max(threshold, 1e-9)
    )
    matches, match_counts, matched_right_rows = [], Counter(), set()
    for negated_score, *_, left_row, right_row in ranked_pairs:
        if match_counts[left_row] != k and not (one_to_one and right_row in matched_right_rows):
            matches.append((left_row, right_row, -negated_score))
            match_counts[left_row] += 1
            matched_right_rows.add(right_row)
    return sorted(matches, key=lambda match: match[0])


def has_number_conflict(first, second):
    a, b = (
        Counter({word: min(2, words.count(word)) for word in words if not word.isalpha()})
        for words in (first.split(), second.split())
    )
    return bool(a - b and b - a)


def dedupe_by_brute_force(texts, rows, threshold, allow_number_conflicts):
    compute_score = make_scorer(texts)
    kept_rows, removed, matches_by_text = [], [], {}
    for row in rows:
        scores = [
            (compute_score(texts[row], texts[kept]), kept)
            for kept in kept_rows
            if allow_number_conflicts or not has_number_conflict(texts[row], texts[kept])
        ]
        score, kept = max(scores, key=lambda pair: pair[0], default=(0, None))
        if score >= max(threshold, 1e-9):
            removed.append((row, *matches_by_text.setdefault(texts[row], (kept, score))))
        else:
            kept_rows.append(row)
    return sorted(removed)


def generate_names(count, seed):
    """Return short texts with exact copies, reordered words, repeated words, typos and blanks."""
    rng = random.Random(seed)
    vocabulary = random.Random(0)
    words = ["".join(vocabulary.choices("abcdef", k=vocabulary.randint(1, 7))) for _ in range(25)]
    texts = []
    for _ in range(count):
        text = " ".join(rng.choices(words, range(25, 0, -1), k=rng.choice([0, 1, 1, 2, 2, 3, 9])))
        if text and rng.random() < 0.3:
            index = rng.randrange(len(text))
            text = text[:index] + rng.choice("abxy1") + text[index + 1 :]
        texts.append(rng.choice(texts) if texts and rng.random() < 0.2 else text)
    return texts


def count_passage_edits(item, text):
    """Return the lowest edit distance from the word list `item` to a passage of `text`."""
    distances = [0] * (len(text) + 1)
    for prefix_length, item_word in enumerate(item, 1):
        previous, distances = distances, [prefix_length]
        for index, word in enumerate(text):
            substitution = previous[index] + (word != item_word)
            distances.append(min(substitution, previous[index + 1] + 1, distances[-1] + 1))
    return min(distances)
