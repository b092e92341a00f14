"""Errors that a user can act on. Each message is one line and names the cause."""


class DeepGBMError(Exception):
    """Bad input, a bad setting, or a model or broker that is not there."""


class DamagedVersionError(DeepGBMError):
    """A file of a version is missing, is cut short or fails its checksum."""


class NewerFormatError(DeepGBMError):
    """A later release has written the version."""


class VersionTakenError(DeepGBMError):
    """Another writer has moved the model on."""


class MissingVersionError(DeepGBMError):
    """A version was never written, or has been pruned."""


class StorageError(DeepGBMError):
    """The model directory is full, out of reach or not allowed."""


class DiskFullError(StorageError):
    """Deleting old versions may help."""


class RegistryError(DeepGBMError):
    """The schema registry gave no answer that says anything about a record."""

    status, code = 0, 0  # of HTTP, and the registry's own
