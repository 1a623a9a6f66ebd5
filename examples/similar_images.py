"""Find resized, recompressed and lightly retouched copies of images, by their perceptual hashes.

    python -m examples.similar_images images.lsh scan ~/Pictures
    python -m examples.similar_images images.lsh find download.jpg
    python -m examples.similar_images images.lsh groups

It needs `pip install imagehash pillow`. Scan a directory again to follow its changes.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import imagehash
from PIL import Image, ImageOps

import lshdb

# The maximum Hamming distance between copies. Unrelated images differ in about 32 of 64 bits.
MAX_DISTANCE = 8
READ_ERRORS = (OSError, ValueError, Image.DecompressionBombError)


def compute_fingerprint(path: Path) -> str:
    """Return the pHash of an image after EXIF rotation and compositing on white."""
    with Image.open(path) as stored:
        stored.draft(None, (256, 256))  # A JPEG decodes several times faster at a smaller size.
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Converting 16-bit greys would clip nearly all to white.
        image = image.convert("I").point(lambda level: level / 256)
    background = Image.new("RGBA", image.size, "white")
    return str(imagehash.phash(Image.alpha_composite(background, image.convert("RGBA"))))


def decode_path(id: object) -> str:
    """Ids are file: URIs, because an id must be text and a file's name may be any bytes."""
    return unquote(urlsplit(str(id)).path, errors="surrogateescape")


def try_compute_fingerprint(id: str) -> str | None:
    try:
        return compute_fingerprint(Path(decode_path(id)))
    except READ_ERRORS as error:
        click.echo(f"skipped {decode_path(id)!r}: {error}", err=True)
        return None


def list_image_files(directory: Path) -> dict[str, dict[str, int]]:
    """Return the id of each image, with the metadata from which a later scan detects a change."""
    suffixes = Image.registered_extensions()
    paths = sorted(p for p in directory.rglob("*") if p.suffix.lower() in suffixes and p.is_file())
    stats = {path.as_uri(): path.stat() for path in paths}
    return {id: {"size": stat.st_size, "changed": stat.st_mtime_ns} for id, stat in stats.items()}


@contextmanager
def open_database(database: Path, create: bool = False) -> Iterator[lshdb.Database]:
    try:
        with lshdb.open(database, create=create) as db:
            yield db
    except lshdb.Error as error:
        raise click.ClickException(str(error)) from error


@click.group(help=__doc__)
@click.argument("database", type=Path)
@click.pass_context
def main(context: click.Context, database: Path) -> None:
    context.obj = database


@main.command("scan")
@click.argument(
    "directory", type=click.Path(True, file_okay=False, resolve_path=True, path_type=Path)
)
@click.pass_obj
def scan_directory(database: Path, directory: Path) -> None:
    """Hash the directory's new and changed images, and delete those that no longer exist."""
    files = list_image_files(directory)
    with open_database(database, create=True) as db, ThreadPoolExecutor() as pool:
        index = db.create_index("pictures", "hamming", bits=64, exist_ok=True)
        stored_metas = {
            id: meta for id, _, meta in index.items() if directory in Path(decode_path(id)).parents
        }
        changed_ids = [id for id, meta in files.items() if stored_metas.get(id) != meta]
        hashed = zip(changed_ids, pool.map(try_compute_fingerprint, changed_ids), strict=True)
        codes = {id: code for id, code in hashed if code}
        # Hashing finishes before the transaction begins, so other writers wait only for the commit.
        with db.transaction():
            index.delete_many(
                [id for id, meta in stored_metas.items() if files.get(str(id)) != meta]
            )
            index.upsert_many(list(codes), codes.values(), map(files.get, codes))
        click.echo(f"{len(codes)} hashed, {len(index)} in the index")


@main.command("find")
@click.argument("image", type=Path)
@click.option("--distance", default=MAX_DISTANCE, show_default=True)
@click.pass_obj
def find_copies(database: Path, image: Path, distance: int) -> None:
    """List the copies of an image, nearest first, with the number of bits that differ."""
    try:
        code = compute_fingerprint(image)
    except READ_ERRORS as error:
        raise click.ClickException(str(error)) from error
    with open_database(database) as db:
        for hit in db["pictures"].query(code, threshold=distance):
            click.echo(f"{hit.score:2.0f} {decode_path(hit.id)!r}")


@main.command("groups")
@click.option("--distance", default=MAX_DISTANCE, show_default=True)
@click.pass_obj
def print_groups(database: Path, distance: int) -> None:
    """List each group of images that are copies of one another, on a line."""
    with open_database(database) as db:
        for ids in db["pictures"].clusters(threshold=distance):
            click.echo(list(map(decode_path, ids)))


if __name__ == "__main__":
    main()
