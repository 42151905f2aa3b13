"""The exception that is shown to users, and the safe description of all others."""


class UserError(Exception):
    """The command cannot proceed. The message names the cause, and is shown instead of a traceback."""

    def __str__(self) -> str:
        """Return the message with secrets masked: it often quotes user input, and appears in CI logs."""
        from mcp_audit.privacy.masking import mask_standalone

        return mask_standalone(super().__str__())


def describe_exception(error: BaseException) -> str:
    """Return the type and source location of `error`. Its text may quote traffic, so it is left out."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    location = f" at {traceback.tb_frame.f_globals.get('__name__')}:{traceback.tb_lineno}" if traceback else ""
    return f"{type(error).__name__}{location}"
