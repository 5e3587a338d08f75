"""All that is particular to earlier formats. The rest of the package knows only the current one."""

from collections.abc import Mapping

from slaterank.io.arrays import Buffer
from slaterank.model.migrations import v1


def upgrade_files(version: int, files: Mapping[str, Buffer]) -> Mapping[str, Buffer]:
    """A model folder's files, as the current format would hold them."""
    return v1.upgrade_files(files) if version == 1 else files
