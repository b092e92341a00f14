"""HTML to the text that a reader sees."""

import html
import re

# Only these count without an attribute, since <url> or <name> often stands for a word that was taken out.
_ELEMENTS = (
    "a|abbr|article|aside|big|blockquote|body|br|caption|center|cite|code|dd|del|div|dl|dt|figcaption|figure|font|"
    r"footer|h[1-6]|head|header|hr|html|img|ins|li|main|nav|ol|p|pre|s|section|small|span|strike|sub|sup|table|tbody|"
    r"td|tfoot|th|thead|title|tr|tt|ul|\w+:\w+"
)
_WITHIN_A_WORD = re.compile(r"(?i)</?(?:b|i|u|em|strong|mark|wbr)>")
_MARKUP = re.compile(
    r"(?is)<!--.*?(?:-->|\Z)|<(script|style)\b[^<>]*+>.*?(?:</\1\s*>|\Z)|<[!?][a-z][^<>]*+>|</[a-z][\w:-]*+\s*>"
    rf"|<(?:{_ELEMENTS})\s*+/?>|<[a-z][\w:-]*+\s[^<>=]*+=[^<>]*+>"
)
_ENTITY = re.compile(r"&#?\w{1,32};")


def without_markup(text: str) -> str:
    if "<" in text:
        text, tags = _MARKUP.subn(" ", _WITHIN_A_WORD.sub("", text))
        text = " ".join(text.split()) if tags else text  # indentation must not use up the length that is read
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text
