"""asyncssh's SFTP server on loopback, which refuses or drops its connection to order.

python tests/support/sftp_server.py PORT DIRECTORY
"""

import asyncio
import sys
from pathlib import Path

import asyncssh
from orders import Orders

PORT, DIRECTORY = int(sys.argv[1]), Path(sys.argv[2])
orders = Orders(DIRECTORY)


class Login(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == ("dummy", "dummy")


class Files(asyncssh.SFTPServer):
    def __init__(self, channel):
        super().__init__(channel, chroot=DIRECTORY / "data")

    def obey(self, request):
        fault = orders.fault_for(request)
        if fault:
            orders.log(request=request)
        if fault == "deny":
            raise asyncssh.SFTPPermissionDenied("as ordered")
        if fault:
            self.connection.abort()
            raise asyncssh.SFTPFailure("as ordered")

    def read(self, file, offset, size):
        self.obey(f"GET {offset}")
        return super().read(file, offset, size)

    def write(self, file, offset, data):
        self.obey(f"PUT {offset}")
        return super().write(file, offset, data)

    def remove(self, path):
        self.obey(f"DELETE {path.decode()}")
        return super().remove(path)


async def serve():
    keys = [asyncssh.generate_private_key("ssh-ed25519")]
    await asyncssh.listen("127.0.0.1", PORT, server_factory=Login, server_host_keys=keys, sftp_factory=Files)
    await asyncio.Event().wait()


asyncio.run(serve())
