"""Reads the text and the tables of a client report without a browser."""

from html.parser import HTMLParser

from tests.support.commands import run_cli


class Report(HTMLParser):
    """A parsed report. `texts` and `tables` are by section id, and a table is a list of rows by column heading."""

    def __init__(self, path):
        super().__init__()
        self.texts = {}
        self.tables = {}
        self.pins = []
        self.image_count = 0
        self._section_id = "header"
        self._tag = None
        self._attributes = {}
        self._headings = []
        self._cells = None
        self.headline = None
        self.feed(path.read_text("utf-8"))

    @property
    def text(self):
        """The visible text of the whole page."""
        return " ".join(self.texts.values())

    def handle_starttag(self, tag, attrs):
        self._tag = tag
        self._attributes = dict(attrs)
        self.image_count += tag == "img"
        if tag in ("section", "footer"):
            self._section_id = self._attributes.get("id", tag)
        elif tag == "tr":
            self._cells = []
        elif tag in ("td", "th"):
            self._cells.append("")

    def handle_endtag(self, tag):
        if tag == "tr" and self._tag == "th":
            self._headings = self._cells
        elif tag == "tr":
            self.tables.setdefault(self._section_id, []).append(dict(zip(self._headings, self._cells, strict=True)))
        if tag == "tr":
            self._cells = None

    def handle_data(self, data):
        if self._tag in ("style", "script", "title") or not data.strip():
            return
        if self._cells:
            self._cells[-1] += data.strip()
        if self._tag == "h2" and self.headline is None:
            self.headline = data
        if self._section_id == "findings" and self._attributes.get("class", "").startswith("pin"):
            self.pins.append(data)
        self.texts[self._section_id] = f"{self.texts.get(self._section_id, '')} {data.strip()}".strip()


def render_report(output_directory, *maps, **options):
    """Run `spadmap report` on `maps`, and return the parsed page."""
    run_cli("report", *maps, out=output_directory / "report.html", overwrite=True, **options)
    return Report(output_directory / "report.html")
