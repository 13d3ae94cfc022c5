"""Chooses the length of the segments of an eager run. The progress bar and Ctrl-C are handled between segments."""

from tqdm.auto import tqdm

BAR_DELAY_SECONDS = 2.0
_SEGMENT_SECONDS = 0.2
# Each segment remaps its scratch memory and screens for divergence, which costs a few steps for a large model.
_MIN_SEGMENT_STEPS = 128
_MIN_STEPS_TIME_LIMIT = 2.0  # slow steps get fewer than _MIN_SEGMENT_STEPS, to stay within this time
_SECONDS_PER_BYTE = 4e-8
_MAX_SEGMENT_SECONDS = 10.0
_MAX_GROWTH_RATIO = 32  # the ratio of a segment's steps to those of the last timed segment
_MAX_SEGMENT_STEPS = 2**30


def create_progress_bar(step_count: int | None, progress: bool | None) -> tqdm:
    """By default it appears after a delay, and only in a terminal or a notebook."""
    disable = None if progress is None else not progress
    return tqdm(
        total=step_count, unit="step", unit_scale=True, disable=disable, delay=0 if progress else BAR_DELAY_SECONDS
    )


def choose_segment_seconds(state_bytes: int) -> float:
    """Each segment copies the state and screens it, so a large state needs long segments."""
    return min(max(_SEGMENT_SECONDS, state_bytes * _SECONDS_PER_BYTE), _MAX_SEGMENT_SECONDS)


def choose_segment_steps(step_rate: float | None, seconds: float) -> int:
    """`step_rate` is the number of steps per second, if it has been measured."""
    if step_rate is None:
        return 1
    min_steps = min(int(step_rate * _MIN_STEPS_TIME_LIMIT), _MIN_SEGMENT_STEPS)
    return min(max(1, int(step_rate * seconds), min_steps), _MAX_SEGMENT_STEPS)


def update_step_rate(
    step_rate: float | None, planned_steps: int, actual_steps: int, seconds: float, host_was_busy: bool
) -> float:
    if step_rate is None:
        return 1 / _MIN_STEPS_TIME_LIMIT  # the time of the first segment includes compilation
    measured_rate = actual_steps / seconds
    is_reliable = not host_was_busy and (actual_steps == planned_steps or seconds > _SEGMENT_SECONDS)
    if measured_rate > step_rate or is_reliable:
        return min(measured_rate, max(step_rate, actual_steps * _MAX_GROWTH_RATIO / _SEGMENT_SECONDS))
    return step_rate
