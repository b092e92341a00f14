"""Files beside the versions that only an older release reads."""

from ..directory import VersionStore

# Through these, format 3's learners handed rows to the one that wrote the model. Their events are read again.
_CONTRIBUTIONS = "contributions/"


def delete_obsolete_files(store: VersionStore) -> None:
    with store.doing("tidy"):
        for name in store.folder.listing(_CONTRIBUTIONS):
            store.folder.delete(name)
