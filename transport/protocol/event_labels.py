"""The labels that pages, tables and alerts show beside an event's message.

>>> format_event_labels("warning", 2, is_accepted=True)
['warning', 'seen 2 times before', 'accepted as normal']
"""

from transport.protocol.report import Severity


def format_event_labels(
    severity: Severity, previous_count: int, *, is_accepted: bool = False, is_muted: bool = False
) -> list[str]:
    """Return `severity`, followed by each other label that applies."""
    labels: list[str] = [severity]
    if previous_count:
        labels.append("seen before" if previous_count == 1 else f"seen {previous_count:,} times before")
    if is_accepted or is_muted:
        labels.append("accepted as normal" if is_accepted else "muted")
    return labels
