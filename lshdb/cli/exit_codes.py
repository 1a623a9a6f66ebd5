"""Exit codes."""

from enum import IntEnum

from lshdb import errors


class ExitCode(IntEnum):
    NEGATIVE_RESULT = 1  # The command ran, and found a fault or a missing id.
    USAGE_ERROR = 2  # The options or the input are wrong; click uses 2 as well.
    STORAGE_ERROR = 3  # A database or a file is damaged, or cannot be written.
    LOCK_TIMEOUT = 4  # Another writer held the lock; a retry may succeed.
    INTERRUPTED = 130
    BROKEN_PIPE = 141
    TERMINATED = 143


def get_exit_code(error: Exception) -> ExitCode:
    match error:
        case errors.LockTimeoutError():
            return ExitCode.LOCK_TIMEOUT
        case FileNotFoundError() | IsADirectoryError() | NotADirectoryError():
            return ExitCode.USAGE_ERROR
        case OSError() | MemoryError():
            return ExitCode.STORAGE_ERROR
    return ExitCode.USAGE_ERROR
