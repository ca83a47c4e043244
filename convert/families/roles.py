"""Gives tensors their roles, which then travel with them through renames, casts and the algebra.

That costs time, so only a transform that reads roles calls `with_roles`. A tensor that has one keeps it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from weightcast.families.family import EXPERT, Fields, family_of
from weightcast.families.model_types import has_conv1d
from weightcast.formats.common.errors import Error
from weightcast.formats.core.roles import Kind, Role, guessed_role, in_first_expert
from weightcast.formats.core.tensor import Tensor, with_marks
from weightcast.models.config import Config

__all__ = ["Kind", "Role", "Roles", "with_roles"]


class Roles:
    """A config's family tells the roles of the tensors that it describes, and the rest are guessed from their names."""

    def __init__(self, config: Config | None) -> None:
        self._config, self._family, self._has_conv1d = config or {}, family_of(config), has_conv1d(config)
        # Only the layers that are asked about are worked out. None stands for the tensors outside the layers.
        self._described = cache(self._of_layer)
        self._by_name = cache(self._worked_out)

    def of(self, tensor: Tensor) -> Role:
        return tensor.role or self._by_name(in_first_expert(tensor.name), tensor.shape)

    def name_of(self, kind: Kind) -> str | None:
        """The family's name for its first tensor of this kind outside the layers."""
        return next((name for name, role in self._described(None).items() if role.kind is kind), None)

    def _worked_out(self, name: str, shape: tuple[int, ...]) -> Role:
        return self._by_family(name) or guessed_role(name, shape, self._has_conv1d)

    def _by_family(self, name: str) -> Role | None:
        if self._family is None:
            return None
        name = self._family.usual_name(name)
        if found := re.fullmatch(rf"{re.escape(self._family.layer_prefix)}([0-9]{{1,9}})\.(.+)", name):
            return self._described(int(found[1])).get(re.sub(r"(?<=experts\.)\d+(?=\.)", EXPERT, found[2]))
        return self._described(None).get(name)

    def _of_layer(self, number: int | None) -> dict[str, Role]:
        # A config that can't be understood is for the whole-model check to judge.
        with suppress(Error):
            if family := self._family:
                fields = Fields(self._config, family)
                if number is None or number < fields.count(family.layers_field):
                    specs = family.outer(fields) if number is None else family.layer(fields, number)
                    return {spec.name: spec.role for spec in specs}
        return {}


def with_roles(tensors: Mapping[str, Tensor], config: Config | None) -> dict[str, Tensor]:
    roles = Roles(config)
    # Tensors that are marked alike share their marks.
    set_in = cache(lambda marks, role: marks._replace(role=role))
    return {
        name: each if each.role else with_marks(each, set_in(each.marks, roles.of(each)))
        for name, each in tensors.items()
    }
