"""Makes `gradwatch.integrations` importable from a clone, where its modules lie in the top-level `integrations/`.

An installed wheel has them in a real package of this name, which Python prefers to this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "integrations")]
