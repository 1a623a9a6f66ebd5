"""The registry of hash families."""

from pkgutil import resolve_name

from lshdb.common.spec import Spec
from lshdb.errors import ExistsError, InvalidTypeError, SpecError, UnknownFamilyError
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.families.banded_lsh import Family

# Imported when first used, since each brings in its kernels.
_BUILT_IN_FAMILIES = {
    "minhash": "lshdb.families.minhash:MinHash",
    "cws": "lshdb.families.weighted_minhash:WeightedMinHash",
    "simhash": "lshdb.families.random_projection.simhash:SimHash",
    "pstable": "lshdb.families.random_projection.pstable:PStable",
    "learned": "lshdb.families.ivf:InvertedFile",
    "bitsampling": "lshdb.families.bit_sampling.family:BitSampling",
}
_registered_families: dict[str, type[Family]] = {}


def register_family[FamilyClass: type[Family]](family: FamilyClass) -> FamilyClass:
    """Make a `Family` subclass usable as `family=` in this process. Works as a decorator.

    Raises ExistsError for the name of a built-in family.
    """
    if not (isinstance(family, type) and issubclass(family, Family) and hasattr(family, "name")):
        raise InvalidTypeError(f"{family!r} is not a subclass of lshdb.Family with a `name`")
    if family.name in _BUILT_IN_FAMILIES:
        raise ExistsError(f"{family.name!r} is a built-in family; choose another name")
    _registered_families[family.name] = family
    return family


def require_registered(name: str) -> None:
    if name not in _BUILT_IN_FAMILIES and name not in _registered_families:
        raise UnknownFamilyError(
            f"the hash family {name!r} is unknown; call lshdb.register_family with its class "
            f"first. Known families: {', '.join([*_BUILT_IN_FAMILIES, *_registered_families])}"
        )


def list_built_in_families(kind: str) -> list[str]:
    """Return the names of the built-in families that can index `kind`."""
    return [
        name
        for name, class_path in _BUILT_IN_FAMILIES.items()
        if kind in resolve_name(class_path).kinds
    ]


def find_family(spec: Spec) -> type[IndexAlgorithm]:
    name = spec.family
    require_registered(name)
    family: type[IndexAlgorithm] = _registered_families.get(name) or resolve_name(
        _BUILT_IN_FAMILIES[name]
    )
    if spec.kind not in family.kinds:
        raise SpecError(f"family {name!r} is for {' and '.join(family.kinds)}, not {spec.kind}")
    return family
