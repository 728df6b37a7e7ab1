from dataclasses import dataclass

from cavetrio import tool


@dataclass
class Region:
    """A part of the image.

    Attributes:
        corner: Its top left, in pixels.
    """

    corner: tuple[int, int]


@tool(effect="write", timeout=5)
def crop(region: Region, size: tuple[int, int]) -> tuple[int, int]:
    """Crop the image.

    What lies outside is lost.

    Args:
        size: Its width and height.
    """
    return region.corner[0] + size[0], region.corner[1] + size[1]
