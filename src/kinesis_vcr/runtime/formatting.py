"""Human-readable sizes, durations and counts."""


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in binary units, such as `1.5 MiB`."""
    if byte_count < 1024:
        return f"{byte_count:,.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        byte_count /= 1024
        if byte_count < 1024:
            return f"{byte_count:,.1f} {unit}"
    return f"{byte_count / 1024:,.1f} TiB"


def format_seconds(seconds: float) -> str:
    """Return `seconds` in its two largest units, such as `2 h 5 min`."""
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {remaining_seconds} s"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` or its regular plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
