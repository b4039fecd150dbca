"""The editor's end of a background host: finding its socket, and copying bytes both ways.

An editor waits for this at every launch, so it imports only what is built into Python.

What goes to the host is in frames, each a length and that many bytes: a greeting, then the
editor's input, then an empty frame for the end of that input. So a closed socket always means
that the editor has gone. The host answers the greeting with one frame, then sends plain JSON
lines, and last of all `FAREWELL`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import os
import stat
import sys
from _blake2 import blake2b

ATTACH, DESCRIBE, STOP = b"A", b"D", b"S"  # a greeting's first byte
WELCOME, FAILURE = b"+", b"-"  # the first byte of its answer
FAREWELL = b"\0"  # which JSON never contains
HEADER_SIZE = 4
BUFFER_SIZE = 256 * 1024
SOCKET_SUFFIX = ".host"

_GREETING_TIMEOUT = 3.0
_MAX_RUNTIME_PATH = 64  # a socket's whole path has about 100 bytes

# Variables that tell one window, shell or login from the next. Any other may be a key or a
# setting, so an editor that differs in it gets another host.
_NOISE = """
    _ PWD OLDPWD SHLVL COLUMNS LINES PS1 LS_COLORS GPG_TTY
    TERM COLORTERM COLORFGBG TERM_PROGRAM TERM_PROGRAM_VERSION TERM_SESSION_ID TERMINAL_EMULATOR
    TMUX TMUX_PANE STY WINDOW WINDOWID WINDOWPATH ZELLIJ_PANE_ID ZELLIJ_SESSION_NAME VTE_VERSION
    ITERM_SESSION_ID KITTY_PID KITTY_WINDOW_ID KITTY_LISTEN_ON WEZTERM_PANE WEZTERM_UNIX_SOCKET
    ALACRITTY_LOG ALACRITTY_SOCKET ALACRITTY_WINDOW_ID GNOME_TERMINAL_SCREEN GNOME_TERMINAL_SERVICE
    KONSOLE_DBUS_SERVICE KONSOLE_DBUS_SESSION KONSOLE_DBUS_WINDOW SHELL_SESSION_ID WT_SESSION
    SSH_CLIENT SSH_CONNECTION SSH_TTY STARSHIP_SESSION_KEY ATUIN_SESSION ATUIN_HISTORY_ID
    XDG_SESSION_ID XDG_VTNR XDG_ACTIVATION_TOKEN DESKTOP_STARTUP_ID SESSION_MANAGER
    GIO_LAUNCHED_DESKTOP_FILE GIO_LAUNCHED_DESKTOP_FILE_PID
    INVOCATION_ID JOURNAL_STREAM MANAGERPID MEMORY_PRESSURE_WATCH SYSTEMD_EXEC_PID
    LaunchInstanceID SECURITYSESSIONID XPC_FLAGS XPC_SERVICE_NAME __CFBundleIdentifier
    NVIM ZED_TERM VSCODE_CWD VSCODE_PID VSCODE_IPC_HOOK VSCODE_IPC_HOOK_CLI VSCODE_GIT_IPC_HANDLE
"""


def socket_folder() -> str:
    """A folder that only this user can enter. Raises OSError if there can be none."""
    runtime, user = os.environ.get("XDG_RUNTIME_DIR", ""), os.geteuid()
    folder = f"/tmp/acp-host-{user}"
    usable = os.path.isabs(runtime) and len(os.fsencode(runtime)) <= _MAX_RUNTIME_PATH
    if usable and os.path.isdir(runtime) and os.stat(runtime).st_uid == user:
        folder = f"{runtime}/acp-host"
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.mkdir(folder, 0o700)
    except FileExistsError:
        pass
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != user or found.st_mode & 0o077:
        raise PermissionError(f"{folder} must be a folder of yours that nobody else can enter")
    return folder


def addresses() -> tuple[str, str]:
    """Where the host for this command line listens: if it serves any directory, and if only this.

    The names are digests of all that can decide a host's behaviour, so no option is parsed here.
    """
    noise = set(_NOISE.split())
    settings = sorted(item for item in os.environ.items() if item[0] not in noise)
    umask = os.umask(0o077)
    os.umask(umask)
    # Containers can share a runtime folder, and still see different files.
    root, here = os.stat("/"), os.stat(".")
    anywhere = (sys.argv[1:], settings, sys.prefix, __file__, umask, root.st_dev, root.st_ino)
    folder = socket_folder()

    def address(*identity: object) -> str:
        return f"{folder}/{blake2b(ascii(identity).encode(), digest_size=10).hexdigest()}"

    return address(anywhere), address(anywhere, os.getcwd(), here.st_ino)


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_SIZE) + payload


def receive_frame(link: _socket.socket) -> bytes:
    return _receive(link, int.from_bytes(_receive(link, HEADER_SIZE)))


def _receive(link: _socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionResetError("The host closed the connection")
        data += more
    return data


def attach_greeting() -> bytes:
    return ATTACH + b"\0".join(name + b"=" + value for name, value in os.environb.items())


def greet(address: str, greeting: bytes) -> tuple[_socket.socket, bytes]:
    """Connect, and return the host's answer. Raises OSError if it is gone, leaving or stuck."""
    link = _socket.socket(_socket.AF_UNIX)
    try:
        link.settimeout(_GREETING_TIMEOUT)
        link.connect(address)
        link.sendall(frame(greeting))
        return link, receive_frame(link).removeprefix(WELCOME)
    except OSError:
        link.close()
        raise


def relay_if_running() -> None:
    """Relay to this command line's host and exit. Returns, with no input read, if there is none."""
    try:
        anywhere, here = addresses()
        link, log = greet(anywhere if os.path.exists(anywhere) else here, attach_greeting())
    except OSError:
        return
    relay(link, os.fsdecode(log))


def relay(link: _socket.socket, log: str) -> None:
    """Copy until the host or the editor ends the connection, then end the process."""
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    link.setblocking(True)
    link.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, BUFFER_SIZE)
    os.set_blocking(0, True)
    os.set_blocking(1, True)
    _thread.start_new_thread(_copy_input, (link,))
    while data := _read(link.fileno()):
        rest = memoryview(data.removesuffix(FAREWELL))
        try:
            while rest:
                rest = rest[os.write(1, rest) :]
        except ConnectionError:  # the editor has gone
            os._exit(0)
        if data.endswith(FAREWELL):
            os._exit(0)
    print(f"Error: The background host ended unexpectedly. Its log is {log}", file=sys.stderr)
    os._exit(1)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, BUFFER_SIZE)
    except OSError:
        return b""


def _copy_input(link: _socket.socket) -> None:
    try:
        while data := _read(0):
            link.sendall(frame(data))
        link.sendall(frame(b""))
    except OSError:
        return  # the other thread reports it, after passing on the host's last words
    # A script that has sent everything still reads the answers. A dead editor does not.
    import select

    output, closed = select.poll(), select.POLLERR | select.POLLHUP
    output.register(1, closed)
    if any(events & closed for _, events in output.poll()):
        os._exit(0)


if __name__ == "__main__":
    relay(_socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
