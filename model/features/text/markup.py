"""HTML to the text that a reader sees."""

import html
import re

# Only these count without an attribute, since <url> or <name> often stands for a word that was taken out.
_ELEMENTS = (
    "a|abbr|article|aside|big|blockquote|body|br|caption|center|cite|code|dd|del|div|dl|dt|figcaption|figure|font|"
    r"footer|h[1-6]|head|header|hr|html|img|ins|li|main|nav|ol|p|pre|s|section|small|span|strike|sub|sup|table|tbody|"
    r"td|tfoot|th|thead|title|tr|tt|ul|\w+:\w+"
)
_TAG_WITHIN_A_WORD = re.compile(r"(?i)</?(?:b|i|u|em|strong|mark|wbr)>")
_MARKUP_BETWEEN_WORDS = re.compile(
    r"(?is)<!--.*?(?:-->|\Z)"  # a comment
    r"|<(script|style)\b[^<>]*+>.*?(?:</\1\s*>|\Z)"  # an element whose content is not shown
    r"|<[!?][a-z][^<>]*+>"  # a declaration
    r"|</[a-z][\w:-]*+\s*>"  # a closing tag
    rf"|<(?:{_ELEMENTS})\s*+/?>"  # an opening tag without attributes
    r"|<[a-z][\w:-]*+\s[^<>=]*+=[^<>]*+>"  # and one with some
)
_ENTITY = re.compile(r"&#?\w{1,32};")


def without_markup(text: str) -> str:
    """`text` without its tags, comments and scripts, and with entities such as &amp; spelled out."""
    if "<" in text:
        text = _TAG_WITHIN_A_WORD.sub("", text)
        text, replaced = _MARKUP_BETWEEN_WORDS.subn(" ", text)
        if replaced:
            text = " ".join(text.split())  # indentation must not use up the length that is read
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    return text
