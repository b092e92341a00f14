"""The model in a version. It is apart from `version.py`, which commands that load no model import."""

from ..model.arrays import copied, section
from ..model.model import Model
from .version import Version


def model_of(version: Version) -> Model:
    """A copy, which may learn."""
    return Model.restore(version.header.model, copied(section(version.arrays, "model")))
