import enum


class ArtifactKind(str, enum.Enum):
    """What went in, and so what comes back. The values are a stored format."""

    FILE = "file"
    FOLDER = "folder"
    GLOB = "glob"
    DICT = "dict"  # Lists too.
    DATAFRAME = "dataframe"
    ARRAY = "array"
    TENSOR = "tensor"
    IMAGE = "image"
    BYTES = "bytes"
    REFERENCE = "reference"  # A path or URL that the store does not own.
