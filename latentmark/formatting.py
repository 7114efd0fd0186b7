"""Formats detection results as text, for the command line and the demo."""

from latentmark.results import Detection, Segment

MIN_PRINTED_P_VALUE = 1e-300  # near the smallest float64, below which a p-value loses precision and then becomes 0


def format_detection(detection: Detection) -> str:
    """Return one line, such as "marked, message 0xBEEF (p = 3e-40)" or "no mark found (p = 1)"."""
    if detection.detected:
        return f"marked, {format_payload(detection)}"
    return f"no mark found ({format_p_value(detection.p_value)})"


def format_payload(result: Detection | Segment) -> str:
    """Return the message, the key's name if there is one, and the p-value."""
    message_text = "unreadable" if result.message is None else format_message(result.message, result.bits)
    key_text = f", key {result.key_name}" if result.key_name else ""
    return f"message {message_text}{key_text} ({format_p_value(result.p_value)})"


def format_message(message: int, bits: int) -> str:
    """Return the message in hexadecimal, zero-padded to the payload size."""
    num_digits = bits // 4
    return f"0x{message:0{num_digits}X}"


def format_p_value(p_value: float) -> str:
    return f"p = {p_value:.2g}" if p_value > MIN_PRINTED_P_VALUE else f"p < {MIN_PRINTED_P_VALUE:g}"
