"""Parse the frame rate of an image sequence."""

from fractions import Fraction

from otvm_cli.errors import OtvmError


def parse_rate(fps: Fraction | float | str) -> Fraction:
    """Return `fps` as a fraction. 23.976 and 29.97 become the exact NTSC rates."""
    try:
        rate = Fraction(str(fps))
    except (ValueError, ZeroDivisionError):
        rate = Fraction(0)
    if not Fraction(1, 100) <= rate <= 1000:
        raise OtvmError(f"{fps} is not a frame rate from 0.01 to 1000, such as 25 or 23.976.")
    ntsc_rate = Fraction(round(rate) * 1000, 1001)
    is_ntsc = rate > 10 and rate.denominator > 1 and abs(rate - ntsc_rate) < Fraction(1, 200)
    return ntsc_rate if is_ntsc else rate.limit_denominator(1001)
