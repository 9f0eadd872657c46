"""Rewrites the command-line flags in messages as the keywords of the Python API.

The library's messages name options as flags, such as ``--panel-reflectance``. A diagnostic keeps users' text apart in
its parameters, so only its template is rewritten. An error has one string, so a flag in it is rewritten only if it is
a whole word, is a known option, is outside quotes, and is not part of one of the user's texts.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args, get_origin

from edge_runtime.core.diagnostics import STORED_NOTE_TEMPLATE, Diagnostic, restore_diagnostic
from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.strict_model import StrictModel

_QUOTED_PATTERN = r"""(?<!\w)(?:'[^']*'|"[^"]*")(?!\w)"""
# A flag, with the next word if that may be its value: a number, a number's field in a template, or a choice.
_FLAG_PATTERN = (
    r"(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w/\\-]|\.\w)"
    r"(?: (?P<number>\d|\{\w+:)| (?P<word>[a-z][a-z-]*)(?=[\s,;.]|$))?"
)


class KeywordTranslator:
    """Replaces the flags of some options with keywords.

    Parameters
    ----------
    *option_types : type
        The models whose fields are the options.
    **spellings : str
        By option name, the text for any other flag or for a keyword that is spelled differently, such as
        ``gsd="pixel_size="``.
    """

    def __init__(self, *option_types: type[StrictModel], **spellings: str) -> None:
        fields = [item for option_type in option_types for item in option_type.model_fields.items()]
        self._spellings = {name: f"{name}=True" if field.annotation is bool else f"{name}=" for name, field in fields}
        self._spellings |= spellings
        self._choices = {
            (name, choice)
            for name, field in fields
            for annotation in (field.annotation, *get_args(field.annotation))
            if get_origin(annotation) is Literal
            for choice in get_args(annotation)
        }

    def translate_message(self, message: str, user_texts: Iterable[str] = ()) -> str:
        """Return `message` with each known flag replaced, except in quotes and in `user_texts`."""
        protected_texts = sorted({text for text in user_texts if "--" in text}, key=len, reverse=True)
        protected_pattern = "|".join([*map(re.escape, protected_texts), _QUOTED_PATTERN])
        protected_spans = [match.span() for match in re.finditer(protected_pattern, message)]

        def replace_match(match: re.Match[str]) -> str:
            is_protected = any(start <= match.start() and match.end("flag") <= end for start, end in protected_spans)
            return match[0] if is_protected else self._format_keyword(match)

        return re.sub(_FLAG_PATTERN, replace_match, message)

    def translate_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
        """Return `diagnostics` with the flags of their templates replaced. A stored note has only its message."""
        return tuple(
            restore_diagnostic(self.translate_message(str(diagnostic)), diagnostic.code, diagnostic.severity)
            if diagnostic.template == STORED_NOTE_TEMPLATE
            else dataclasses.replace(diagnostic, template=self.translate_message(diagnostic.template))
            for diagnostic in diagnostics
        )

    @contextmanager
    def translate_errors(self, *user_texts: object) -> Iterator[None]:
        """Replace the flags in any `SpadmapError` that the block raises, except in `user_texts`."""
        try:
            yield
        except SpadmapError as error:
            error.args = (self.translate_message(str(error), map(str, user_texts)),)
            raise

    def _format_keyword(self, match: re.Match[str]) -> str:
        name = match["flag"].replace("-", "_")
        if name not in self._spellings:
            return match[0]
        keyword = self._spellings[name]
        if match["number"] and keyword.endswith("="):
            return keyword + match["number"]
        if (name, match["word"]) in self._choices:
            return f'{keyword}"{match["word"]}"'
        return keyword + match.string[match.end("flag") : match.end()]


OUTPUT_TRANSLATOR = KeywordTranslator(out="out=", overwrite="overwrite=True")  # for the `save` of a result
