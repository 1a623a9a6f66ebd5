"""The MinHash command of text-dedup. Arguments: FORMAT INPUT WORK_DIRECTORY."""

import json
import os
import runpy
import sys
from pathlib import Path

CONFIG = """
[input]
input_type = "local_files"
file_type = "{loader}"
[input.read_arguments]
path = "{loader}"
data_files = {pattern}
cache_dir = "cache"
split = "train"
[algorithm]
algorithm_name = "minhash"
text_column = "text"
num_perm = 112
ngram_size = 3
threshold = 0.8
[output]
output_dir = "output"
[debug]
"""


def main(format: str, input_directory: str, work_directory: str) -> None:
    loader = "parquet" if format == "parquet" else "json"
    pattern = json.dumps(f"{input_directory}/*")
    os.chdir(work_directory)
    os.environ["HF_HUB_OFFLINE"] = "1"
    Path("config.toml").write_text(CONFIG.format(loader=loader, pattern=pattern))
    del sys.argv[1:]
    runpy.run_module("text_dedup.minhash", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
