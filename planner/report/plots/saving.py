"""A plot as the bytes of an image file, for a process that has no screen."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib


def image_of(draw: Callable[[], Any], file_format: str) -> bytes:
    """`draw` returns axes on a new figure."""
    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, image = draw().figure, io.BytesIO()
    figure.savefig(image, format=file_format)
    pyplot.close(figure)
    return image.getvalue()
