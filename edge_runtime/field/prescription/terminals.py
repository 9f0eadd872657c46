"""The file format and directory in which each terminal expects a prescription on a USB stick.

Only Raven's CRX is from its maker's manual. The others are from third parties, and none was tried on a terminal.
"""

from typing import Literal, NamedTuple

FileFormat = Literal["shapefile", "isoxml"]
TerminalName = Literal[
    "ag-leader",
    "agco",
    "case-ih",
    "john-deere",
    "new-holland",
    "raven-crx",
    "raven-viper",
    "trimble-fmx",
    "trimble-gfx",
]


class TerminalLayout(NamedTuple):
    """A file format, and the directory of its files relative to the stick's root."""

    format: FileFormat
    directory: str
    is_from_manufacturer: bool = False


DEFAULT_LAYOUTS: dict[FileFormat, TerminalLayout] = {
    "shapefile": TerminalLayout("shapefile", ""),
    "isoxml": TerminalLayout("isoxml", "TASKDATA"),
}
TERMINAL_LAYOUTS: dict[TerminalName, TerminalLayout] = {
    "ag-leader": DEFAULT_LAYOUTS["shapefile"],
    "agco": DEFAULT_LAYOUTS["isoxml"],
    "case-ih": TerminalLayout("shapefile", "Shapefile"),
    "john-deere": TerminalLayout("shapefile", "Rx"),
    "new-holland": TerminalLayout("shapefile", "Shapefile"),
    "raven-crx": TerminalLayout("shapefile", "", is_from_manufacturer=True),
    "raven-viper": TerminalLayout("shapefile", "rxMaps"),
    "trimble-fmx": TerminalLayout("shapefile", "AgGPS/Prescriptions"),
    "trimble-gfx": TerminalLayout("shapefile", "AgData/Prescriptions"),
}
