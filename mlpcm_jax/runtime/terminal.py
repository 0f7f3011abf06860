"""Messages and progress bars, on standard error."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def progress_bar(*columns: str, shown: bool = True) -> Progress:
    """A bar with the time left. It draws nothing where standard error is not a terminal."""
    return Progress(
        "{task.description:8}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        *columns,
        console=console,
        disable=not (shown and console.is_terminal),
        refresh_per_second=2,
    )
