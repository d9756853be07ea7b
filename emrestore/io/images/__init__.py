"""Images as labs have them: TIFF, PNG and MRC files, stacks, and folders of slices."""

from emrestore.io.images.image import Image, open_image
from emrestore.io.images.tiff_writing import write_tiff

__all__ = ["Image", "open_image", "write_tiff"]
