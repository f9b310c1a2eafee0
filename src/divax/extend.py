"""Add your own measures and families. docs/extending.md has whole examples."""

from divax._src.adapters.registry import register_adapter
from divax._src.core.constraints import POSITIVE, REAL, UNIT_INTERVAL, Constraint
from divax._src.families.base import Family, Parameter
from divax._src.families.dispatch import register_kl
from divax._src.measures.custom import PairRow, SideRow, categorical_measure

__all__ = [
    "POSITIVE",
    "REAL",
    "UNIT_INTERVAL",
    "Constraint",
    "Family",
    "PairRow",
    "Parameter",
    "SideRow",
    "categorical_measure",
    "register_adapter",
    "register_kl",
]
