"""Find the field of a dataset's records that holds their text."""

from collections.abc import Collection

from ggrt.errors import InputError, use

CHAT_COLUMNS = ("messages", "conversations", "conversation")
USUAL_COLUMNS = ("text", "content", *CHAT_COLUMNS)


def plain_name(name: str) -> str:
    """Return a field's name without the capitals and the spaces that do not tell it from another."""
    return name.strip().lower()


def find_column(names: Collection[str], wanted: str | None) -> str | None:
    """Return the name that was asked for, or else the first usual one. Of two spellings, the exact wins."""
    sought = USUAL_COLUMNS if wanted is None else [wanted]
    for each in sought:
        if alike := [name for name in names if plain_name(name) == plain_name(each)]:
            return each if each in alike else alike[0]
    return None


def choose_column(place: str, names: Collection[str], textual: Collection[str], wanted: str | None) -> str:
    """Return what `find_column` finds, or else the only one of the names that can hold text."""
    if (found := find_column(names, wanted)) is not None:
        return found
    if wanted is None and len(textual) == 1:
        return next(iter(textual))
    tasks = [use("in perplexity or compare, score its tasks with", multiple_choice=None)]
    missing = "no usual name for text" if wanted is None else f"no {wanted!r:.60}"
    raise InputError(
        f"{place} has {missing} among its fields ({', '.join(names):.200})",
        *(tasks if find_column(names, "choices") else ()),
        use("choose with", column=None),
        'rename one to "text"',
    )
