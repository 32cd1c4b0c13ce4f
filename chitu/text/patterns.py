"""A schema's demands on a string, as regexes that llguidance can compile."""

import re

_DATE = (
    r"(?:\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d](?:[a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"


def _groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}",
        *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)),
    ]
)
_PLAIN = rf"[\w.~!$&'()*+,;=-]|%{_HEX}{{2}}"
_STEP = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = rf"(?:(?:{_PLAIN}|:)*@)?(?:(?:{_PLAIN})*|\[(?:{_IPV6})\])(?::\d*)?"

# The formats that llguidance enforces in JSON. These serve for unquoted strings and for keys.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:\d+W|{_HOURS}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?)",
    "email": rf"{_WORD}(?:\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"(?:{_IPV6})",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:(?://{_AUTHORITY}(?:/{_STEP}*)*|/?(?:{_STEP}+(?:/{_STEP}*)*)?)"
    rf"(?:\?(?:{_STEP}|[/?])*)?(?:#(?:{_STEP}|[/?])*)?",
}

# A pattern in JSON has no complement. These open Zod's emails and Pydantic's decimals.
_COMPLEMENTS = {
    r"\.": r"^(?:[^.][\s\S]*)?$",
    r".*\.\.": r"^\.?(?:[^.]+\.)*[^.]*$",
    "^[-+.]*$": "[^-+.]",
}
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_RESPELLED = {r"\<": "<", r"\>": ">", "[^]": r"[\s\S]"}  # JavaScript's meanings
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_PIECE = re.compile(r"\[\^\]|\[(?:\\.|[^]\\])*+\]?|\\.|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")


def without_look_around(pattern: str) -> tuple[list[str], bool]:
    """Patterns that all match whatever this one does, and whether together they match no more."""
    pieces = [_RESPELLED.get(piece, piece) for piece in _PIECE.findall(pattern)]
    if any(map(_BACK_REFERENCE.fullmatch, pieces)):
        return [], False
    kept: list[str] = []
    looks: list[tuple[bool, list[str]]] = []  # whether each stands at the start, and its pieces
    depth, outside, forked, exact = 0, None, False, True
    for piece in pieces:
        if outside is None and piece in _LOOKS:
            outside = depth
            looks.append((kept == ["^"], []))
        depth += piece.startswith("(") - (piece == ")")
        if outside is not None:
            looks[-1][1].append(piece)
            outside = None if depth == outside else outside
        elif piece in (r"\b", r"\B"):
            exact = False
        else:
            forked |= piece == "|" and not depth
            kept.append(piece)
    patterns = ["".join(kept)]
    if pattern == _ZOD_DURATION:  # all that its look-aheads rule out is an empty part
        return [*patterns, "[^PT]$"], True
    for leads, look in looks:
        same = _as_pattern(look) if leads and not forked and outside is None else None
        exact &= same is not None
        patterns += [same] if same else []
    return patterns, exact


def _as_pattern(look: list[str]) -> str | None:
    """A look-ahead at the start is one more pattern to match."""
    opening, *inner = look[:-1] or look
    if any(piece in (*_LOOKS, r"\b", r"\B") for piece in inner):
        return None
    if opening == "(?!":
        return _COMPLEMENTS.get("".join(inner))
    if opening != "(?=":
        return None
    return f"^(?:{''.join(inner)})" if "|" in inner else "^" + "".join(inner)
