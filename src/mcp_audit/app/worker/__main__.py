"""The entry point of the audit process. Its stdin and stdout are the pipes to the relay process.

With an argument, it detaches from the process tree, and kills that process group if the relay process is killed.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    guarded_process_group = int(sys.argv[1]) if len(sys.argv) > 1 else None
    if guarded_process_group is not None and os.fork():
        os._exit(0)
    # A service manager signals every process at once. The relay process drains, and then stops this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    from mcp_audit.app.worker.frame_inbox import FrameInbox
    from mcp_audit.util.descriptors import redirect_to_devnull

    def kill_guarded_group() -> None:
        if guarded_process_group is not None:
            with contextlib.suppress(OSError):
                os.killpg(guarded_process_group, signal.SIGKILL)

    input_descriptor, output_descriptor = os.dup(0), os.dup(1)
    redirect_to_devnull(0)
    os.dup2(2, 1)  # for `print` in a custom rule
    inbox = FrameInbox(input_descriptor, kill_guarded_group)
    try:
        from mcp_audit.app.worker.worker import run_worker

        run_worker(inbox, output_descriptor, preloads_schemas=guarded_process_group is None)
    except BaseException as error:
        from mcp_audit.errors import describe_exception

        print(f"mcp-audit: the audit process failed with {describe_exception(error)}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
