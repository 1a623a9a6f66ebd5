"""Keep-first by brute force."""

from tests.support.cli import compute_text_jaccard


def keep_first(records, threshold=0.8, stored=()):
    kept = []
    for record in records:
        scores = (compute_text_jaccard(record["text"], other["text"]) for other in [*stored, *kept])
        if all(score < threshold for score in scores):
            kept.append(record)
    return kept
