"""What all the reports' pictures share."""

import io

from matplotlib.figure import Figure


def png_of(figure: Figure, dpi: float = 100) -> bytes:
    """Render a figure. Noise hardly compresses, so little time is spent on that."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=dpi, pil_kwargs={"compress_level": 1})
    return png.getvalue()
