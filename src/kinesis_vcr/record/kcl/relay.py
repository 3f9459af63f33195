"""The daemon's child process: it passes its stdin and stdout to the recorder through the Unix socket `sys.argv[1]`.

One runs per shard, so it imports almost nothing and then becomes a shell. The shell waits for the recorder to send an
exit status.
"""

import _socket
import os
import sys

if __name__ == "__main__":
    recorder_socket = _socket.socket(_socket.AF_UNIX)
    recorder_socket.connect(sys.argv[1])
    descriptors = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in (0, 1))
    recorder_socket.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    os.dup2(recorder_socket.fileno(), 0)
    os.close(1)
    os.execv("/bin/sh", ["sh", "-c", 'read status; exit "${status:-1}"', "kinesis-vcr-relay"])
