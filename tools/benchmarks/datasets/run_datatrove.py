"""The four stages of datatrove's MinHash pipeline. Arguments: FORMAT INPUT WORK_DIRECTORY.

It splits words at white space, which is much faster than datatrove's default of spaCy.
"""

import os
import sys
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, readers, writers
from datatrove.utils.word_tokenizers import WordTokenizer


class WhitespaceTokenizer(WordTokenizer):  # type: ignore[misc]
    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


def main(format: str, input_directory: str, work_directory: str) -> None:
    signatures, buckets, removals, output = (
        f"{work_directory}/{name}" for name in ("signatures", "buckets", "removals", "output")
    )
    config, shard_count = dedup.MinhashConfig(n_grams=3), len(os.listdir(input_directory))
    if format == "parquet":
        reader, writer = readers.ParquetReader(input_directory), writers.ParquetWriter(output)
    else:
        reader = readers.JsonlReader(input_directory)
        writer = writers.JsonlWriter(output, compression="zstd")
    hasher = dedup.MinhashDedupSignature(signatures, config, language=WhitespaceTokenizer())
    stages: list[tuple[list[Any], int]] = [
        ([reader, hasher], shard_count),
        ([dedup.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([dedup.MinhashDedupCluster(buckets, removals, config=config)], 1),
        ([reader, dedup.MinhashDedupFilter(removals), writer], shard_count),
    ]
    for index, (pipeline, task_count) in enumerate(stages):
        LocalPipelineExecutor(
            pipeline,
            tasks=task_count,
            workers=min(task_count, os.cpu_count() or 1),
            logging_dir=f"{work_directory}/logs-{index}",
            start_method="fork",
        ).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
