"""A callback with a misspelt event would never be called, so it is refused."""

from mingpt.errors import UserError, did_you_mean


def require_known_events(callback: type, base: type) -> None:
    events = [name for name in vars(base) if name.startswith("on_")]
    for name, member in vars(callback).items():
        if name.startswith("on_") and callable(member) and name not in events:
            raise UserError(
                f"{callback.__name__}.{name} would never be called.{did_you_mean(name, events)} "
                f"The events are {', '.join(events)}."
            )
