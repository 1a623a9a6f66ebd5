"""The kinds of index. Each is imported when first used, since it brings in its kernels."""

from pkgutil import resolve_name

from lshdb.common.spec import Spec
from lshdb.kinds.base import Kind

_KIND_CLASSES = {
    "text": "lshdb.kinds.jaccard:TextKind",
    "set": "lshdb.kinds.jaccard:SetKind",
    "weighted": "lshdb.kinds.weighted:WeightedKind",
    "cosine": "lshdb.kinds.vectors:CosineKind",
    "euclidean": "lshdb.kinds.vectors:EuclideanKind",
    "dot": "lshdb.kinds.vectors:DotKind",
    "hamming": "lshdb.kinds.hamming:HammingKind",
}


def make_kind(spec: Spec) -> Kind:
    kind: Kind = resolve_name(_KIND_CLASSES[spec.kind])(spec)
    return kind
