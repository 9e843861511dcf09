"""The `readers serve` command."""

import asyncio
import gc
import ipaddress
import logging
import socket
from contextlib import suppress
from pathlib import Path

from endosynth.errors import InputError
from endosynth.io.records import read_record
from endosynth.readers.design import SECRETS_FILE, Secrets
from endosynth.report.result import command

logger = logging.getLogger(__name__)


@command
def serve(study: Path | str, *, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve a reader study until interrupted, and log the links for readers and the organizer.

    Args:
        study: The study directory.
        host: The address to listen on.
        port: The port to listen on; 0 selects any free port.
    """
    # Only this command needs the web framework.
    import uvicorn

    from endosynth.readers.server.app import open_application

    if _is_event_loop_running():
        raise InputError(f"A notebook cannot serve a study. Run `endosynth readers serve {study}` in a terminal.")
    directory = Path(study)
    with open_application(directory) as app, _open_socket(host, port) as server_socket:
        _log_links(server_socket, read_record(directory / SECRETS_FILE, Secrets))
        # An access log would contain readers' IP addresses and secret links.
        config = uvicorn.Config(
            app, access_log=False, log_level="warning", server_header=False, proxy_headers=False, timeout_keep_alive=60
        )
        gc.freeze()  # otherwise each full collection traverses pandas and SciPy while readers wait
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([server_socket])


def _is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _open_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server_socket = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from None
    # Connections inherit this option. Without it, a response body waits about 40 ms for its headers' ACK.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def _log_links(server_socket: socket.socket, study_secrets: Secrets) -> None:
    host, port = server_socket.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = socket.gethostname()
    elif address.version == 6:
        host = f"[{host}]"
    if not address.is_loopback:
        logger.warning("Other machines can reach this server, which uses plain HTTP. Put it behind an HTTPS proxy.")
    logger.info(f"Invitation, for readers: http://{host}:{port}{study_secrets.invitation_path}")
    logger.info(f"Results, for you alone:  http://{host}:{port}{study_secrets.organizer_path}")
    logger.info("Stop with Ctrl+C. Answers are saved as they arrive, and the links stay valid after a restart.")
