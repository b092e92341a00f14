"""The model in a version. It is apart from `version.py`, which commands that load no model import."""

from ..model.arrays import copied, section
from ..model.model import Model
from .version import Version


def model_of(version: Version) -> Model:
    """The model that is saved in `version`, as a copy that may learn."""
    return Model.restore(version.header.model, copied(section(version.arrays, "model")))
