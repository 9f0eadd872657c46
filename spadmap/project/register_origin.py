"""What the register of detected outlines was built from, which tells when its outlines no longer apply."""

from typing import Any

from pydantic import Field, ValidationError

from edge_runtime.core.strict_model import StrictModel
from spadmap.project.layout import Layout, write_text_atomically


class RegisterOrigin(StrictModel):
    """The content of detected-outlines.json.

    Attributes
    ----------
    generation : str
        Changes whenever outlines are retired or the register is lost, so that every survey is searched again.
    settings : dict or None
        The settings of the detection. None if they are unknown.
    field_bounds : dict of str to tuple of float
        For each field, the west, south, east and north in degrees of the surveys that were searched.
    """

    generation: str = ""
    settings: dict[str, Any] | None = None
    field_bounds: dict[str, tuple[float, float, float, float]] = Field(default_factory=dict)

    @classmethod
    def read(cls, layout: Layout) -> RegisterOrigin:
        """Return the stored origin, or an empty one if it or its register is missing or invalid."""
        try:
            return cls.model_validate_json(layout.register_origin.read_bytes()) if layout.register.exists() else cls()
        except FileNotFoundError, ValidationError:
            return cls()

    def write(self, layout: Layout) -> None:
        """Store this origin. The caller holds the lock "edit"."""
        write_text_atomically(layout.register_origin, self.model_dump_json(indent=1))
