"""Command-line options that several topics offer."""

import argparse
from collections.abc import Iterable


def add_choices(parser: argparse.ArgumentParser, flag: str, choices: Iterable[str]) -> None:
    """Add an option that takes some of `choices`, comma-separated, or "none"; all by default."""
    choice_names = list(choices)

    def parse_names(text: str) -> list[str]:
        selected_names = [] if text == "none" else text.split(",")
        if unknown := [name for name in selected_names if name not in choice_names]:
            raise argparse.ArgumentTypeError(
                f"{unknown[0]!r} is not one of {', '.join(choice_names)}"
            )
        return selected_names

    parser.add_argument(
        flag,
        type=parse_names,
        default=choice_names,
        metavar="A,B",
        help=f"none, or some of {', '.join(choice_names)}",
    )
