"""Where pictures are drawn, and how they are written."""

import os
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase

from adpjax.io.writing import replacing


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It picks a back end, which callers with axes do not need.

    return pyplot.subplots(layout="constrained")[1]


def literal(name: Any) -> str:
    """A user's name as a label. Matplotlib would read the text between two $ as a formula."""
    return str(name).replace("$", r"\$")


def picture_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} is not the name of a picture. End it in .png, .svg or .pdf.")
    return suffix


def save(path: str | os.PathLike[str], ax: Axes) -> None:
    """Write the figure that holds these axes. A failure leaves an existing file whole.

    Args:
        path: Its extension gives the format, such as .png, .svg or .pdf.
        ax: Any axes of the figure.

    Raises:
        ValueError: If Matplotlib has no such format.
        OSError: If the file cannot be written.

    Example:
        >>> adp.plot.save("values.svg", adp.plot.values([1.0, 4.0, 9.0]))
    """
    kind, figure = picture_format(path), ax.figure.figure
    with replacing(path) as file:
        figure.savefig(file, format=kind, dpi=150, bbox_inches="tight")
