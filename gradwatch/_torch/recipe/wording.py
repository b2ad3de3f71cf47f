"""Words that the recipe's suspicions share."""

from gradwatch._core.causes import shorten
from gradwatch._torch.model import Site


def place_of(site: Site) -> str:
    parts = [site.location and shorten(site.location), site.module and f"in {site.module}"]
    return ", ".join(filter(None, parts)) or "at an unknown line"
