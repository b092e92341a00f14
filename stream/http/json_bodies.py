"""Reads the JSON of a large body with no Python for each value, also if it has the NaN that `json.dumps` writes."""

import msgspec

from .handler import check_count
from .refusal import RefusalError

_split = msgspec.json.Decoder(list[msgspec.Raw]).decode
# What msgspec refuses and an event may hold, each with valid JSON of its length. The last two are half surrogate pairs.
_MASKS = (b"NaN", b"0.0"), (b"Infinity", b"0.000000"), (rb"\ud", rb"\u0"), (rb"\uD", rb"\u0")


def split_list(body: bytes) -> list[bytes]:
    """The events of a JSON list, each as it was sent."""
    masked = body
    for lenient, mask in _MASKS:
        masked = masked.replace(lenient, mask)
    try:
        parts = _split(masked)
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"broken JSON: {error}") from None
    check_count(len(parts))
    if masked == body:
        return list(map(bytes, parts))
    # A mask keeps every place, so each part is cut from the body where it stands in the masked text.
    events = []
    end = 1  # past the opening bracket
    for part in parts:
        start = masked.index(part, end)
        end = start + len(part)
        events.append(body[start:end])
    return events


def with_nulls(text: bytes) -> bytes:
    """The JSON `text` with null for each NaN and Infinity that is outside a string."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    # With the escapes spelled another way, every quote starts or ends a string.
    pieces = text.replace(rb"\\", rb"\u005c").replace(rb"\"", rb"\u0022").split(b'"')
    outside = b'"'.join(pieces[::2])
    for word in (b"NaN", b"-Infinity", b"Infinity"):
        outside = outside.replace(word, b"null")
    pieces[::2] = outside.split(b'"')
    return b'"'.join(pieces)
